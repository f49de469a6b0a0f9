# BibTeX entries. `for` lists what requires the citation: a model, starting weights, a flow method, a
# protocol or a set of published scores. `quoted` is how the datasets' declarations cite the work.
min2016fixation:
  quoted: Min, Zhai, Gu, Yang. Fixation Prediction through Multimodal Analysis. ACM TOMM 13(1).
  author: Min, X. and Zhai, G. and Gu, K. and Yang, X.
  title: Fixation prediction through multimodal analysis
  journal: ACM Transactions on Multimedia Computing, Communications, and Applications
  volume: 13
  number: 1
  year: 2016
  doi: 10.1145/2996463
coutrot2014saliency:
  quoted: >-
    Coutrot, Guyader. How saliency, faces, and sound influence gaze in dynamic social scenes.
    Journal of Vision 14(8):5, 2014.
  author: Coutrot, A. and Guyader, N.
  title: How saliency, faces, and sound influence gaze in dynamic social scenes
  journal: Journal of Vision
  volume: 14
  number: 8
  pages: 5
  year: 2014
coutrot2015efficient:
  quoted: >-
    Coutrot, Guyader. An efficient audiovisual saliency model to infer eye positions when looking at
    conversations. EUSIPCO 2015.
  author: Coutrot, A. and Guyader, N.
  title: An efficient audiovisual saliency model to infer eye positions when looking at conversations
  booktitle: European Signal Processing Conference (EUSIPCO)
  pages: 1531--1535
  year: 2015
mital2011clustering:
  quoted: Mital, Smith, Hill, Henderson. Cognitive Computation 3(1):5-24, 2011.
  author: Mital, P. K. and Smith, T. J. and Hill, R. L. and Henderson, J. M.
  title: Clustering of gaze during dynamic scene viewing is predicted by motion
  journal: Cognitive Computation
  volume: 3
  number: 1
  pages: 5--24
  year: 2011
tsiami2019behaviorally:
  quoted: >-
    Tsiami, Koutras, Katsamanis, Vatakis, Maragos. Signal Processing: Image Communication
    76:186-200, 2019.
  author: Tsiami, A. and Koutras, P. and Katsamanis, A. and Vatakis, A. and Maragos, P.
  title: A behaviorally inspired fusion approach for computational audiovisual saliency modeling
  journal: "Signal Processing: Image Communication"
  volume: 76
  pages: 186--200
  year: 2019
tsiami2020stavis:
  for: [protocol stavis]
  quoted: Tsiami, Koutras, Maragos. STAViS. CVPR 2020.
  author: Tsiami, A. and Koutras, P. and Maragos, P.
  title: "STAViS: Spatio-temporal audiovisual saliency network"
  booktitle: &cvpr IEEE Conference on Computer Vision and Pattern Recognition (CVPR)
  pages: 4766--4776
  year: 2020
mathe2012dynamic:
  quoted: &mathe Mathe, Sminchisescu. ECCV 2012; and Actions in the Eye, IEEE TPAMI 2015. Cite both.
  author: Mathe, S. and Sminchisescu, C.
  title: Dynamic eye movement datasets and learnt saliency models for visual action recognition
  booktitle: &eccv European Conference on Computer Vision (ECCV)
  pages: 842--856
  year: 2012
mathe2015actions:
  quoted: *mathe
  author: Mathe, S. and Sminchisescu, C.
  title: "Actions in the eye: Dynamic gaze datasets and learnt saliency models for visual recognition"
  journal: &tpami IEEE Transactions on Pattern Analysis and Machine Intelligence
  volume: 37
  year: 2015
liu2017predicting:
  quoted: Liu, Zhang, Xu, He. Predicting Salient Face in Multiple-face Videos. CVPR 2017.
  author: Liu, Y. and Zhang, S. and Xu, M. and He, X.
  title: Predicting salient face in multiple-face videos
  booktitle: *cvpr
  year: 2017
xu2017learning:
  quoted: >-
    Xu, Jiang, Sun, Ye, Wang. Learning to Detect Video Saliency With HEVC Features.
    IEEE TIP 26(1):369-385, 2017.
  author: Xu, M. and Jiang, L. and Sun, X. and Ye, Z. and Wang, Z.
  title: Learning to detect video saliency with HEVC features
  journal: IEEE Transactions on Image Processing
  volume: 26
  number: 1
  pages: 369--385
  year: 2017

ning2022audiovisual:
  for: [model audio_visual, published scores Ning et al.]
  author: Ning, H. and Zhao, B. and Hu, Z. and He, L. and Pei, E.
  title: Audio-visual collaborative representation learning for dynamic saliency prediction
  journal: Knowledge-Based Systems
  volume: 256
  year: 2022
bak2016spatiotemporal:
  for: [model two_stream, published scores Bak et al.]
  author: Bak, C. and Kocak, A. and Erdem, E. and Erdem, A.
  title: Spatio-temporal saliency networks for dynamic saliency prediction
  howpublished: arXiv:1607.04730
  year: 2016
hooshanfar2025dtfsal:
  for: [published scores DTFSal]
  author: Hooshanfar, K. and Hosseini, A. and Kalhor, A. and Araabi, B. N.
  title: "DTFSal: Audio-visual dynamic token fusion for video saliency prediction"
  howpublished: arXiv:2504.10070
  year: 2025
hou2007saliency:
  for: [model sr]
  author: Hou, X. and Zhang, L.
  title: "Saliency detection: A spectral residual approach"
  booktitle: *cvpr
  year: 2007
guo2008spatiotemporal:
  for: [model pqft]
  author: Guo, C. and Ma, Q. and Zhang, L.
  title: Spatio-temporal saliency detection using phase spectrum of quaternion Fourier transform
  booktitle: *cvpr
  year: 2008
harel2006graph:
  for: [model gbvs]
  author: Harel, J. and Koch, C. and Perona, P.
  title: Graph-based visual saliency
  booktitle: &nips Advances in Neural Information Processing Systems
  pages: 545--552
  year: 2006

hara2018spatiotemporal:
  for: [weights kinetics]
  author: Hara, K. and Kataoka, H. and Satoh, Y.
  title: Can spatiotemporal 3D CNNs retrace the history of 2D CNNs and ImageNet?
  booktitle: *cvpr
  pages: 6546--6555
  year: 2018
aytar2016soundnet:
  for: [weights soundnet]
  author: Aytar, Y. and Vondrick, C. and Torralba, A.
  title: "SoundNet: Learning sound representations from unlabeled video"
  booktitle: *nips
  pages: 892--900
  year: 2016
pan2016shallow:
  for: [weights deepnet]
  author: Pan, J. and Sayrol, E. and Giro-i-Nieto, X. and McGuinness, K. and O'Connor, N. E.
  title: Shallow and deep convolutional networks for saliency prediction
  booktitle: *cvpr
  pages: 598--606
  year: 2016
wightman2021resnet:
  for: [weights imagenet]
  author: Wightman, R. and Touvron, H. and Jégou, H.
  title: "ResNet strikes back: An improved training procedure in timm"
  booktitle: "NeurIPS Workshop on ImageNet: Past, Present, and Future"
  year: 2021
he2015deep:
  for: [weights imagenet]
  author: He, K. and Zhang, X. and Ren, S. and Sun, J.
  title: Deep residual learning for image recognition
  howpublished: arXiv:1512.03385
  year: 2015
oquab2023dinov2:
  for: [weights dinov2]
  author: Oquab, M. and Darcet, T. and Moutakanni, T. and others
  title: "DINOv2: Learning robust visual features without supervision"
  howpublished: arXiv:2304.07193
  year: 2023
darcet2024registers:
  for: [weights dinov2]
  author: Darcet, T. and Oquab, M. and Mairal, J. and Bojanowski, P.
  title: Vision transformers need registers
  howpublished: arXiv:2309.16588
  year: 2024

weinzaepfel2013deepflow:
  for: [optical flow deepflow]
  author: Weinzaepfel, P. and Revaud, J. and Harchaoui, Z. and Schmid, C.
  title: "DeepFlow: Large displacement optical flow with deep matching"
  booktitle: IEEE International Conference on Computer Vision (ICCV)
  pages: 1385--1392
  year: 2013
kroeger2016fast:
  for: [optical flow dis]
  author: Kroeger, T. and Timofte, R. and Dai, D. and Van Gool, L.
  title: Fast optical flow using dense inverse search
  booktitle: *eccv
  year: 2016
bylinskii2018metrics:
  for: [protocol standard, protocol stavis]
  author: Bylinskii, Z. and Judd, T. and Oliva, A. and Torralba, A. and Durand, F.
  title: What do different evaluation metrics tell us about saliency models?
  journal: *tpami
  volume: 41
  number: 3
  pages: 740--757
  year: 2018
