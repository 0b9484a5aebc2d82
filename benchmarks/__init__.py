"""zerograph beside FSDP2 and DeepSpeed. Run `python -m benchmarks --help`."""
