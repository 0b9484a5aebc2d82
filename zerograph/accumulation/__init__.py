"""Gradient accumulation in which micro-batches pass each block together."""
