"""Exact passes over a dataset: `evaluate`, `predict`, and validation during a run."""
