"""Folders of sound or video files."""
