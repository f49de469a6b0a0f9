title: SumMe, amateur videos, with 10 observers kept apart
based_on: [sources/summe_etmd, folds/summe]
size: 25 videos, about 110,000 frames
