"""Mixture-of-experts layers, with expert parallelism."""
