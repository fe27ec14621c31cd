"""Text and JSON Lines."""
