"""Runs collectives: process groups, transports, streams and their buffers."""
