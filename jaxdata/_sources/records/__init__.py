"""Shards of Examples, in TFRecord or ArrayRecord files."""
