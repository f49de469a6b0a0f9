# What the original releases of Coutrot 1 and 2 share.
upstream: http://antoinecoutrot.magix.net/public/databases.html
terms: None stated.
videos: "{video}.{avi,mp4}"
gaze: {reader: coutrot}
sound_note: "yes"
quirks:
  - Clips are named as in the STAViS copy, so `clip_7` is `clip7`.
  - >-
    The video files hold the original sound, so a variant whose observers heard another sound, or
    none, is stored without sound.
  - >-
    Gaze can be longer or shorter than its video, and it is unknown which end holds the surplus.
    Both start together here, and the surplus is counted. A difference of over 50 frames and over a
    quarter of the length is refused.
  - >-
    It is unknown whether pixels count from 0 or 1. They count from 1 if some position lies on the
    picture's far edge and none lies below 1. The manifest records the reading.
  - An observer's name is their index in the clip, which may not be the same person across clips.
  - A clip that was not shown in the chosen condition is left out and named in the manifest.
