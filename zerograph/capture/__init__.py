"""Captures a model with Dynamo and AOTAutograd, and lowers its graphs to segments."""
