"""The compiled step, the loop, evaluation and checkpoints."""
