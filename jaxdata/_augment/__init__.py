"""Image augmentation on the device. `jaxdata.preprocess` exports the operations."""
