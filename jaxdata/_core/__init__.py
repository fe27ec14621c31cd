"""Datasets, orders, streams and caches, in NumPy alone."""
