"""Keeps a rank inside its memory limit."""
