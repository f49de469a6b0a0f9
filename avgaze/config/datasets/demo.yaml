title: Three moving objects; gaze follows the one that sounds
source: demo
simulation: {videos: 30, frames: 100, observers: 12}
terms: MIT, as avgaze
videos: videos/*.mp4
gaze: {file: gaze.csv, reader: table, clock: frame}
size: 30 simulated videos of 4 s, 12 simulated observers
sound_note: "yes"
quirks:
  - >-
    Each object has its own look and pitch. One sounds at a time, and gaze follows it after 2 to 5
    frames. Which one sounds is drawn apart from the picture, so only a model that hears can tell.
  - Fetch encodes the videos and writes a gaze table, which then go through the usual ingest.
evidence: Simulated on the spot, in every test run.
