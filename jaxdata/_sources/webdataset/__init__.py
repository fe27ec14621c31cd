"""WebDataset: `samples` indexes tar shards, and `members` decodes what they hold."""
