"""Datasets, orders, streams and caches, in NumPy alone."""

import numpy as np

# glibc keeps freed memory up to twice the largest block it has unmapped (see mallopt(3)). Until it
# has seen a large one, every batch's pages are returned and faulted in again, and packed streams
# run at a third of their speed. This block is never touched, so it takes no memory.
np.empty(4 << 20, np.uint8)
