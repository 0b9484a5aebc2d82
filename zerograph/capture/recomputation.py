"""Finds the blocks that a memory plan gives a level."""

from zerograph.capture.regions import find_stacks as find_stacks
from zerograph.passes.recompute import tag as tag
