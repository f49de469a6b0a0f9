title: ETMD, excerpts of six films, with 10 observers kept apart
based_on: [sources/summe_etmd, folds/etmd]
size: 12 videos, about 62,000 frames
quirks:
  - The ETMD at cognimuse.cs.ntua.gr is another recording, which this dataset does not read.
