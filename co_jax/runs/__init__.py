"""Run folders: configuration, checkpoints, metrics and results on disk."""
