"""Bytes to values and back: TFRecord, Example, images and tables."""
