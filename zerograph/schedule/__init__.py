"""Schedules as data: their nodes, their verifier, their cost, and their renderings."""
