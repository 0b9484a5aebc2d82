"""Fits the models of transformers and PEFT to capture, without importing either library."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from zerograph.capture.adapter import Adapter
from zerograph.capture.flash_attention import RowFinder, uses_flash_attention
from zerograph.capture.modules import generating_together
from zerograph.capture.wrappers import PreparedForAccelerate
from zerograph.hf import kv_cache
from zerograph.hf.save_pretrained import with_whole_weights


class HuggingFaceAdapter(Adapter):
    """Leaves other models as they are."""

    def __init__(self) -> None:
        self._row_finder = RowFinder()

    @staticmethod
    def needs_regions(model: nn.Module) -> bool:
        """Flash attention's mask is read on the host, outside the blocks' graphs."""
        return uses_flash_attention(model)

    @staticmethod
    def members(base: type) -> dict[str, Any]:
        members: dict[str, Any] = {"_is_accelerate_prepared": PreparedForAccelerate()}
        for name, wrap in _WRAPPERS.items():
            if inspect.isfunction(method := inspect.getattr_static(base, name, None)):
                members[name] = wrap(method)
        return members

    @staticmethod
    def finish_subclass(subclass: type) -> None:
        """Run the `__init_subclass__` of transformers' layers, which compiled classes suppress.

        It wraps the forward of each subclass, and only the outermost wrapper checkpoints. Without
        one, the results would be right and all activations saved.
        """
        module = sys.modules.get("transformers.modeling_layers")
        layer = getattr(module, "GradientCheckpointingLayer", None)
        # Older releases checkpoint in `__call__`, and have no hook.
        if layer in subclass.__mro__ and (hook := vars(layer).get("__init_subclass__")):
            hook.__func__(subclass)

    @staticmethod
    def tensors_in(output: Any) -> Iterator[Tensor]:
        return kv_cache.tensors_in(output)

    def install(self, module: nn.Module) -> None:
        """Name a model's default loss, or transformers' warning about it would break the graph."""
        if hasattr(type(module), "loss_function") and vars(module).get("loss_type", "") is None:
            vars(module)["loss_type"] = "ForCausalLM"

    def begin_forward(self) -> None:
        self._row_finder.forget()

    @contextlib.contextmanager
    def around_region(
        self, region: nn.Module, kind: type, args: Any, kwargs: Any
    ) -> Iterator[tuple[Any, Any]]:
        with kv_cache.bound_to_block(region, (*args, *kwargs.values())):
            yield self._row_finder.prepare(region, kind, args, kwargs)


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "generate": generating_together,
    "save_pretrained": with_whole_weights,
}
