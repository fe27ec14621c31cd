"""The loop around the step: feeding it, pausing, and the hooks that run at each pause."""
