"""Frozen weights that stay in a library's packed form, in the shards and on the wire."""
