title: HEVC test sequences and face clips, without sound
source: hevc
upstream: https://github.com/remega/video_database/tree/80711cd0723fade3a85929fd9926aafef089bf46
terms: Free use with citation. The test sequences have their own owners.
citation: >-
  Xu, Jiang, Sun, Ye, Wang. Learning to Detect Video Saliency With HEVC Features.
  IEEE TIP 26(1):369-385, 2017.
downloads:
  - file: video_database.zip
    holds: [videos, gaze]
    urls:
      - https://github.com/remega/video_database/archive/80711cd0723fade3a85929fd9926aafef089bf46.zip
videos: videos/{video}.avi
n_videos: 33
video_names: {Basketball Drive: BasketballDrive}
look_alikes:
  - [RaceHorsesC, RaceHorsesD]
  - [BasketballDrill, BasketballDrillText]
  - [Vidyo1, Vidyo3, Vidyo4]
  - [Yan, Simo, Male, Female, Lee, Couple]
gaze: {file: video_database.mat, reader: video_database, clock: picture}
size: 33 videos of 240p to 1080p, 32 observers
sound_note: "no"
quirks:
  - Lai Jiang, Mai Xu and Xin Deng recorded it at Beihang University.
  - "`BasketballDrive` is the file `Basketball Drive.avi`."
  - One row names no video, and fixations on `Lee` run past its end. They are dropped and counted.
  - "`BQTerrace` has 601 frames where the gaze file says 600. All are kept."
evidence: >-
  The real gaze file and 25 real videos. The download was run on a replica, and the URL has not been
  tried.
