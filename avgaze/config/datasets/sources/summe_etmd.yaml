# One release holds the gaze of both SumMe and ETMD.
source: summe_etmd
upstream: http://cvsp.cs.ntua.gr/research/aveyetracking/
terms: None stated.
citation: >-
  Tsiami, Koutras, Katsamanis, Vatakis, Maragos. Signal Processing: Image Communication
  76:186-200, 2019.
downloads:
  - file: SumMe_ETMD.zip
    holds: [videos, sound, gaze]
    urls: [http://cvsp.cs.ntua.gr/research/aveyetracking/SumMe_ETMD.zip]
videos: video/{video}.{mp4,avi}
sound: audio_mono/{video}.wav
gaze: {file: eyetracking/all_videos.mat, reader: summe_etmd}
sound_note: "yes"
quirks:
  - >-
    Gaze is in fractions of the picture, by the one public reader. The file is refused if under
    three quarters of its positions lie between 0 and 1.
  - >-
    The mark for a lost sample is unknown. NaN, (0, 0) and values off the picture are all left out
    and counted.
  - The gaze file covers both SumMe and ETMD; the other set's rows are counted as not ingested.
evidence: >-
  Replicas only, in the layout that one public reader expects. No real file has been read, and the
  URL has not been tried.
