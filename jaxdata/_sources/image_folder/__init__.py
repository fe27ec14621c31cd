"""Folders with a row for each file and their labels, and the loaders of images among them."""
