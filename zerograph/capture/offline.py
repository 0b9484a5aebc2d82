"""The old name of analysis/trace.py, until its last importers have changed."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("zerograph.analysis.trace")
