"""Local and remote files."""
