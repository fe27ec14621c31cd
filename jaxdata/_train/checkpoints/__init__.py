"""Checkpoints: the folder, its one writer, resuming a run, and `save` and `restore`."""
