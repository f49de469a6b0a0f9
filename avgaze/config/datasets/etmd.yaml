title: ETMD, excerpts of six films, as STAViS ships it
based_on: [sources/stavis, folds/etmd]
subset: ETMD_av
citation: >-
  Tsiami, Koutras, Katsamanis, Vatakis, Maragos. Signal Processing: Image Communication
  76:186-200, 2019.
  Tsiami, Koutras, Maragos. STAViS. CVPR 2020.
size: 12 videos, 61,668 frames
