"""The child process in which TFDS and TensorFlow run."""
