"""All that knows transformers, TRL, PEFT or Accelerate. Its public names need the `hf` extra."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zerograph.hf.loading import from_pretrained
    from zerograph.hf.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin", "from_pretrained"]


def __getattr__(name: str) -> Any:
    # These modules import transformers, which is optional and takes seconds.
    if name not in __all__:
        raise AttributeError(f"module 'zerograph.hf' has no attribute '{name}'")
    module = "loading" if name == "from_pretrained" else "trainer"
    return getattr(importlib.import_module(f"zerograph.hf.{module}"), name)
