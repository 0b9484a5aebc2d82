"""From a constructor to a compiled model."""
