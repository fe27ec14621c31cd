"""Streams whose plan changes, and what they can tell of their rows."""
