"""One training step, and how it is traced and compiled."""
