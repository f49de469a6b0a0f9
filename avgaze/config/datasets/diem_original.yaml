title: DIEM, with its observers kept apart and the classic 64/20 split
based_on: [folds/diem]
source: diem
upstream: https://thediemproject.wordpress.com/videos-and%C2%A0data/
terms: Research and non-commercial use; Creative Commons 3.0, non-commercial and share-alike.
citation: Mital, Smith, Hill, Henderson. Cognitive Computation 3(1):5-24, 2011.
downloads:
  - file: diem.tar.gz
    holds: [video_archives, videos, sound, gaze]
    urls: [https://www2.informatik.uni-hamburg.de/WTM/corpora/GASP/datasets/ave/diem.tar.gz]
    by_hand: as one 7z archive for each video, from http://www.mediafire.com/?mpu3ot0m2o384
video_archives: "{video}.7z"
videos: video/{video}.mp4
sound: audio/{video}.wav
gaze:
  file: event_data/{observer}.asc_*_{video}.txt
  reader: diem
  screen: [1280, 960]
folds:
  always_tested: [ami_ib4010_closeup_720x576, ami_ib4010_left_720x576,
    news_tony_blair_resignation_720x540]
size: 84 videos, over 236,000 frames
sound_note: "yes"
quirks:
  - The download is the University of Hamburg's mirror. The authors' own files come only by hand.
  - >-
    Gaze is in pixels of a 1280x960 screen, on which the video was centred and unscaled. By the
    first author's rule, a row counts if both eyes fixate and both are on the picture, and its
    position is their mean.
  - Observers' files can differ in length. None is cut to the shortest.
  - The test set is the STAViS copy's 17 videos and three more. Whole videos are stored.
evidence: >-
  The 49 real gaze files of `arctic_bears_1066x710`, with a generated video. The rest is replicas.
  No real video, sound or archive has been read, and the URL has not been tried.
