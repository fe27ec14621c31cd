"""Operations on images and sounds, for the device. `jaxdata.preprocess` exports the operations."""
