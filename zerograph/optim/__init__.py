"""`zerograph.Optimizer`, the updates that it runs, and the hooks around any optimizer's step."""
