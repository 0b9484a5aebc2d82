"""Schedules as data: their nodes, their execution order, their plan and their verifier."""
