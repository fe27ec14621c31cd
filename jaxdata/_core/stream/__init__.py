"""Endless, seekable batches: orders, plans, and reading ahead."""
