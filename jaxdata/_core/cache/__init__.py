"""The column store, its folder, and the policy for when to build a cache."""
