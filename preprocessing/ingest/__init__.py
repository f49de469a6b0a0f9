"""The ingest stage: from source files to shards."""
