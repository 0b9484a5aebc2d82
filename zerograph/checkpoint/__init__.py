"""Sharded checkpoints, and the export of weights. docs/checkpoint-format.md has the format."""
