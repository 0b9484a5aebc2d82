"""Fits the models of transformers and PEFT to capture, without importing either library."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from zerograph.capture.adapter import Adapter
from zerograph.hf import accelerate_prepare, gradient_checkpointing, kv_cache
from zerograph.hf.flash_attention import RowFinder, uses_flash_attention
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
    def finish_subclass(subclass: Any, base: type, *, has_limit: bool) -> None:
        if inspect.isfunction(save := inspect.getattr_static(base, "save_pretrained", None)):
            subclass.save_pretrained = with_whole_weights(save)
        gradient_checkpointing.restore(subclass)
        if has_limit:
            gradient_checkpointing.take_over(subclass)

    @staticmethod
    def tensors_in(output: Any) -> Iterator[Tensor]:
        return kv_cache.tensors_in(output)

    def install(self, model: nn.Module, planned: Iterable[nn.Module]) -> None:
        accelerate_prepare.watch()
        gradient_checkpointing.set_planned(model, planned)
        for module in model.modules():
            # transformers' warning about a model without a loss type would break its graph.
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

    def arguments_to_repeat(self, region: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        fork = functools.partial(kv_cache.fork_for_block, region)
        return tuple(map(fork, args)), {name: fork(value) for name, value in kwargs.items()}
