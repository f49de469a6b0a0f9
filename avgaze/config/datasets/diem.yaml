title: DIEM, television, trailers and adverts, as STAViS ships it
based_on: [sources/stavis, folds/diem]
subset: DIEM
citation: >-
  Mital, Smith, Hill, Henderson. Cognitive Computation 3(1):5-24, 2011.
  Tsiami, Koutras, Maragos. STAViS. CVPR 2020.
size: 81 videos, 236,459 frames
terms: Research and non-commercial use; Creative Commons 3.0, non-commercial and share-alike.
quirks:
  - Some frames have no gaze. They are stored and counted.
