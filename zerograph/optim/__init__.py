"""The optimizer, and what goes around its step."""
