"""Model files: GGUF headers, shards and their fingerprints."""
