"""Builds sharded models: `zerograph.Init`, the meta device, and `zerograph.compile`."""
