"""The optical-flow stage: from frame shards to optical flow shards."""
