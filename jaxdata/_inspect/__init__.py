"""Pictures, tables and statistics of data."""
