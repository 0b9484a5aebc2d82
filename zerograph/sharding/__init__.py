"""Where each parameter lies: its unit, its shards, its ranks and its storage tier."""
