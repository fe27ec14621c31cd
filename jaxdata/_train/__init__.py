"""Device placement, the compiled step, the loop, evaluation and checkpoints."""
