# What the six STAViS copies share. {subset} is each one's name in the release.
source: stavis
upstream: http://cvsp.cs.ntua.gr/research/stavis/
terms: None stated. Cite both STAViS and the original dataset.
downloads:
  - file: fold_lists.tar.gz
    holds: [fold_lists]
    urls: [http://cvsp.cs.ntua.gr/research/stavis/data/fold_lists.tar.gz]
  - file: video_frames/{subset}.tar.gz
    holds: [frames]
    urls: ["http://cvsp.cs.ntua.gr/research/stavis/data/video_frames/{subset}.tar.gz"]
  - file: video_audio/{subset}.tar.gz
    holds: [sound]
    urls: ["http://cvsp.cs.ntua.gr/research/stavis/data/video_audio/{subset}.tar.gz"]
  - file: annotations/{subset}.tar.gz
    holds: [gaze, maps]
    urls: ["http://cvsp.cs.ntua.gr/research/stavis/data/annotations/{subset}.tar.gz"]
fold_lists: "{subset}_list_*fps.txt"
frames: "{subset}/{video}/img_{frame}.jpg"
sound: "{subset}/{video}/*.wav"
maps: "{subset}/{video}/maps/eyeMap_{frame}.jpg"
gaze: {file: "{subset}/{video}/fixMap_{frame}.mat", reader: fixation_maps}
sound_note: "yes"
quirks:
  - Frames are squashed to 340x256 and maps to 640x480. Both are stored byte for byte.
  - >-
    Gaze comes as a map of fixated pixels, so observers are unknown, and two on one pixel count
    once. Each pixel is stored as a point at its centre. `eye_tracks.mat` is not read.
  - >-
    A video's listed length and its counts of frames, maps and fixation maps can differ. The
    smallest is used, and the surplus is counted.
  - Whole frame rates are listed slightly low; 24.999750 is read as 25.
  - Sound is padded or trimmed at its end to the picture's length, and the samples are counted.
evidence: >-
  Replicas, in the layout that STAViS's code reads, and the real fold lists. No real archive or
  fixation map has been read, and the URLs have not been tried.
