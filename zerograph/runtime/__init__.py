"""Executes schedules: shards, buffers and collectives. It knows nothing of FX or the passes."""
