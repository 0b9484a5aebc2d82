"""Runs the passes on a model's graphs, under one plan for its memory budget."""
