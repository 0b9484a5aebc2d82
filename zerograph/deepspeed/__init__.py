"""DeepSpeed's interface, at DeepSpeed's paths: `import zerograph.deepspeed as deepspeed`."""
# ruff: noqa: F401

from zerograph.deepspeed import accelerator, aliases, checkpointing, comm, moe, ops, utils, zero
from zerograph.deepspeed.accelerator import get_accelerator
from zerograph.deepspeed.comm import init_distributed
from zerograph.deepspeed.engine import DeepSpeedEngine
from zerograph.deepspeed.starting import add_config_arguments, initialize
from zerograph.deepspeed.utils import log_dist, logger

# The release of DeepSpeed whose interface this is. Libraries choose their code by it.
__version__ = "0.20.3+zerograph"
__version_major__, __version_minor__, __version_patch__ = 0, 20, 3

dist = comm

aliases.add_nested_modules()
