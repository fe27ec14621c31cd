"""One file or one folder for each origin of data."""
