"""One module for each origin of data."""
