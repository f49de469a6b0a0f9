"""Plain functions that turn recordings into shards and read them back."""
