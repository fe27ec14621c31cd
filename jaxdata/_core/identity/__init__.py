"""Knowing functions and their inputs by content, so that no result is stale."""
