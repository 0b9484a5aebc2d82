"""The former place of comm/buffer_pool.py, until its importers have followed."""

from zerograph.comm.buffer_pool import BufferPool, choose_buffer

__all__ = ["BufferPool", "choose_buffer"]
