"""The ways to see whole weights outside a forward."""
