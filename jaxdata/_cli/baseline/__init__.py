"""What `train` learns and `predict` repeats: the label, the inputs and the run file."""
