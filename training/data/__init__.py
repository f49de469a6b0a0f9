"""Model inputs, datasets and samplers.

`inputs` defines the tensors of a clip, and reads them from a `video_source`. `clip_dataset` reads
clips from shards by random access, through the `frame_cache`, and `streaming` reads them
sequentially. `sampling` selects the clips of an epoch, and `loader` creates the `DataLoader`.
`device_loader` assembles batches on a GPU, from its `resident_frames`.
"""
