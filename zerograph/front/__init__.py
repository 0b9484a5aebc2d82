"""What users call: the API, config files, and the ties to torch's optimizers."""
