"""Folders of images, and their labels."""
