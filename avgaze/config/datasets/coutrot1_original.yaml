title: Coutrot 1, with about 18 observers a condition kept apart
based_on: [sources/coutrot, folds/coutrot1]
source: coutrot1
citation: >-
  Coutrot, Guyader. How saliency, faces, and sound influence gaze in dynamic social scenes.
  Journal of Vision 14(8):5, 2014.
downloads:
  - file: coutrot_database1.mat
    holds: [gaze]
    urls: [http://antoinecoutrot.magix.net/public/assets/coutrot_database1.mat]
    md5: e32e408d4970e74607234df4133a4ae2
  - file: ERB3_Stimuli.zip
    holds: [videos]
    by_hand: in a browser, from https://mega.nz/#!At8DWR7L!yf5k0jVwL961-jI4FJ2DGUAUqAu-yNbq3s3i6b52M2I
    md5: e0007237c8e4cdae81f31e84ad9fb241
gaze: {file: coutrot_database1.mat}
variants:
  OriginalSounds: {gaze: {condition: OriginalSounds}}
  SameCatSounds: {gaze: {condition: SameCatSounds}, heard: false}
  FacesSounds: {gaze: {condition: FacesSounds}, heard: false}
  LandscapesSounds: {gaze: {condition: LandscapesSounds}, heard: false}
  MovObjectsSounds: {gaze: {condition: MovObjectsSounds}, heard: false}
size: 60 videos, about 26,000 frames
evidence: >-
  The gaze rule was run on real values, an excerpt of 15 clips from the author's SMAC toolbox, put
  into the release's layout. The rest is replicas. The URLs have not been tried, and the two MD5
  sums, which come from the datadings package, have not been seen to match.
