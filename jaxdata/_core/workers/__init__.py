"""Threads and worker processes, and what travels to and from them."""
