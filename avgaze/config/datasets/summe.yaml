title: SumMe, amateur videos, as STAViS ships it
based_on: [sources/stavis, folds/summe]
subset: SumMe
citation: >-
  Tsiami, Koutras, Katsamanis, Vatakis, Maragos. Signal Processing: Image Communication
  76:186-200, 2019.
  Tsiami, Koutras, Maragos. STAViS. CVPR 2020.
size: 25 videos, 109,788 frames
quirks:
  - Each video is listed one frame shorter than its original.
  - Some frames have no gaze. They are stored and counted.
