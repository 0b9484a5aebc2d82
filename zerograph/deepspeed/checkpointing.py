"""`deepspeed.checkpointing`, the short name of activation checkpointing."""

from zerograph.deepspeed.runtime.activation_checkpointing.checkpointing import *  # noqa: F403
from zerograph.deepspeed.runtime.activation_checkpointing.checkpointing import __all__  # noqa: F401
