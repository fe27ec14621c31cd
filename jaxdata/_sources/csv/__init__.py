"""Delimited text to typed columns."""
