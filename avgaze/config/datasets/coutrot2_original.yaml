title: Coutrot 2, with about 20 observers a condition kept apart
based_on: [sources/coutrot, folds/coutrot2]
source: coutrot2
citation: >-
  Coutrot, Guyader. An efficient audiovisual saliency model to infer eye positions when looking at
  conversations. EUSIPCO 2015.
downloads:
  - file: coutrot_database2.mat
    holds: [gaze]
    urls: [http://antoinecoutrot.magix.net/public/assets/coutrot_database2.mat]
  - file: ERB4_Stimuli.zip
    holds: [videos]
    by_hand: in a browser, from https://mega.nz/#!58dARTDR!AII7nCEktkeMqbZ2XqXBFyDsAeMKqBf9reXR-MHPuKk
gaze: {file: coutrot_database2.mat, screen: [1280, 1024]}
variants:
  AudioVisual: {gaze: {condition: AudioVisual}}
  Visual: {gaze: {condition: Visual}, heard: false}
size: 15 videos, about 17,000 frames
quirks:
  - >-
    Public readers disagree on whether gaze is in the video's pixels or in those of a 1280x1024
    screen with the video centred. The reading that puts more gaze on the picture is used; on a tie,
    the screen's only if gaze starts at its centre. If neither puts three quarters there, the file is
    refused. The manifest records the reading.
evidence: Replicas only. No real file has been read, and the URLs have not been tried.
