"""tf.train.Example to columns and back."""
