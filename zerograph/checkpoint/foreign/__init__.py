"""The readers of DeepSpeed's and FSDP2's checkpoints."""
