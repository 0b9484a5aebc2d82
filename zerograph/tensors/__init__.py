"""The tensor subclasses through which a script sees sharded parameters and their gradients."""
