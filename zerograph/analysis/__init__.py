"""The cost model behind `zerograph.explain` and `zerograph schedule`."""
