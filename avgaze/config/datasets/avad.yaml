title: AVAD, short clips of things that sound, as STAViS ships it
based_on: [sources/stavis, folds/avad]
subset: AVAD
citation: >-
  Min, Zhai, Gu, Yang. Fixation Prediction through Multimodal Analysis. ACM TOMM 13(1).
  Tsiami, Koutras, Maragos. STAViS. CVPR 2020.
size: 45 videos, 9,589 frames
quirks:
  - >-
    The format of AVAD's original release is unknown, so there is no `avad_original`. Its home is
    https://sites.google.com/site/minxiongkuo/home.
  - Frame rates are mixed, from 23.976 to 30.
evidence: >-
  One real frame, map and sound file, the real fold lists, and replicas for the rest. No real
  archive or fixation map has been read, and the URLs have not been tried.
