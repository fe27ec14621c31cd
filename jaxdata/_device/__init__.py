"""Meshes, hosts, and batches on devices."""
