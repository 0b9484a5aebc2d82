"""How ranks agree on the order of their collectives, and report it when they cannot."""
