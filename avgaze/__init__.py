"""Where viewers look in video with sound: datasets, saliency models and scores."""
