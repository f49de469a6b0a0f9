title: Coutrot 1, moving objects, landscapes and conversations, as STAViS ships it
based_on: [sources/stavis, folds/coutrot1]
subset: Coutrot_db1
citation: >-
  Coutrot, Guyader. How saliency, faces, and sound influence gaze in dynamic social scenes.
  Journal of Vision 14(8):5, 2014.
  Tsiami, Koutras, Maragos. STAViS. CVPR 2020.
size: 60 videos, 25,192 frames
