"""One file for each Dataset method that makes a new source."""
