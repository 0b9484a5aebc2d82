"""Keeps tensors on the host or in files, and moves them beside the compute.

An offloaded tensor stays a real one: it lies in host memory, or in a mapping of its file. So code
that knows nothing of offload is slow on it at worst, and never computes on nothing.
"""
