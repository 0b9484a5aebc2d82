"""Python runs this as a launched job starts. At its default, a fifth of an import is collection."""

import gc

gc.set_threshold(100_000)
