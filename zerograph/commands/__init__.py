"""The commands `zerograph schedule`, `plan`, `check` and `run`, and the models that they read."""
