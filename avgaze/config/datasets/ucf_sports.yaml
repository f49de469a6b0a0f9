title: UCF-Sports with the gaze of Actions in the Eye, without sound
based_on: [folds/ucf_sports]
source: ucf_sports
upstream: http://vision.imar.ro/eyetracking/description.php
terms: Academic use only, on request from an academic address. Do not pass it on.
shareable: false
citation: Mathe, Sminchisescu. ECCV 2012; and Actions in the Eye, IEEE TPAMI 2015. Cite both.
heard: false
variants:
  original:
    downloads:
      - file: gaze_ucfsa.zip
        holds: [gaze, gaze_notes]
        by_hand: after logging in at http://vision.imar.ro/eyetracking/description.php
      - file: ucf_sports_actions.zip
        holds: [videos, frames]
        urls: [https://www.crcv.ucf.edu/data/ucf_sports_actions.zip]
    videos: "{video}/{number}/*.avi"
    frames: "{video}/{number}/*{frame}.jpg"
    gaze:
      file: samples/{observer}_{video}.avi.txt
      notes: "{geometry,resolution}.txt"
      reader: ucf_sports
      clock: picture
  dhf1k:
    downloads:
      - file: UCF*.zip
        holds: [frames, maps, gaze]
        by_hand: >-
          in a browser, with UCF in capitals at the start of each file's name, from
          https://drive.google.com/drive/folders/1sW0tf9RQMO4RR7SyKhU8Kmbm4jwkFGpQ or
          https://pan.baidu.com/s/110NIlwRIiEOTyqRwYdDnVg
    frames: "{video}/images/*_{frame}.png"
    maps: "{video}/maps/*_{frame}.png"
    fps: 10
    gaze: {file: "{video}/fixation/*_{frame}.png", reader: fixation_maps}
size: 150 videos, about 9,400 frames
sound_note: "no"
quirks:
  - >-
    `original` keeps observers apart. Its 500 Hz samples are in pixels of a screen that the video
    was scaled to fit. Only fixation samples count, and each frame keeps the one nearest its middle.
  - >-
    In `original`, a clip that has no video file is read from its JPEG frames, at the rate in
    `resolution.txt`. It is refused if the recordings' length does not bear that rate out.
  - >-
    `dhf1k` is the copy that the authors of DHF1K made, which saliency papers use. Its observers are
    unknown, its PNG maps are stored byte for byte, and its frames are taken to run at 10 a second.
evidence: >-
  Replicas only, but for the real list of training and test clips. The original's layout rests on
  one public reader. The URLs have not been tried.
