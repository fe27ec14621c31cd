"""Sound and video: files that are decoded a part at a time, and the transforms that cut them."""
