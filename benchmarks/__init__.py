"""Benchmarks against other input pipelines. Start with `python -m benchmarks.run --help`."""
