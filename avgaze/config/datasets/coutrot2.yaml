title: Coutrot 2, meetings, as STAViS ships it
based_on: [sources/stavis, folds/coutrot2]
subset: Coutrot_db2
citation: >-
  Coutrot, Guyader. An efficient audiovisual saliency model to infer eye positions when looking at
  conversations. EUSIPCO 2015.
  Tsiami, Koutras, Maragos. STAViS. CVPR 2020.
size: 15 videos, 16,983 frames
