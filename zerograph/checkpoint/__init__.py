"""Sharded checkpoints, and the export of weights. docs/checkpoints.md has the format."""
