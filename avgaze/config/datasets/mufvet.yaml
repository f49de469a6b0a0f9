title: MUFVET-I, scenes of several people, mostly talking
source: mufvet
upstream: https://github.com/yufanLIU/find/tree/8cf110bf7ab720c592d65b89903dc7670014e9b2
terms: None stated; the same gaze file is BSD 2-clause elsewhere. Clips from YouTube and Youku.
citation: Liu, Zhang, Xu, He. Predicting Salient Face in Multiple-face Videos. CVPR 2017.
downloads:
  - file: find.zip
    holds: [videos, gaze]
    urls: [https://github.com/yufanLIU/find/archive/8cf110bf7ab720c592d65b89903dc7670014e9b2.zip]
videos: Our_database/raw_videos/{video}.mp4
n_videos: 65
gaze: {file: Our_database/video_database.mat, reader: video_database, clock: container}
size: 65 videos of 720p, 39 observers
sound_note: most videos
quirks:
  - >-
    Yufan Liu and Mai Xu recorded it at Beihang University. Sources disagree on whether observers
    heard the sound, so it cannot show whether sound helps a model.
  - >-
    The picture starts up to 1.8 s after the sound, and gaze counts from the sound, so gaze is read
    on the container's clock.
  - The gaze file truncates frame rates (23 for 23.976), so times come from the video.
  - "`012`'s sound outlasts its picture by 3.4 s, which is dropped and counted. `071` has none."
  - >-
    The gaze file covers 75 videos, and some rows are off the picture or past its end. They are
    dropped and counted. One row has observer 0, which is stored as unknown.
evidence: >-
  The real gaze file and 7 real videos. The download was run on a replica, and the URL has not been
  tried.
