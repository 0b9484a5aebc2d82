"""Fits the models of transformers and PEFT to zerograph, without importing either library."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from zerograph.capture.adapter import Adapter
from zerograph.config import Config
from zerograph.hf import (
    accelerate_prepare,
    distributed_config,
    flash_attention,
    gradient_checkpointing,
    kv_cache,
    output_capture,
    saving,
)
from zerograph.tokens.sequence_group import SplitTensor


class HuggingFaceAdapter(Adapter):
    """Leaves other models as they are."""

    packages = (
        "accelerate",
        "diffusers",
        "huggingface_hub",
        "kernels",
        "peft",
        "transformers",
        "trl",
    )
    # These packages' hooks keep what they see in context variables, which no micro-batches share.
    packages_with_hooks = "peft", "transformers"

    take_over_layout = staticmethod(distributed_config.take_over_layout)
    describe_export = staticmethod(saving.describe_export)
    # Flash attention's mask is read on the host, outside the blocks' graphs.
    needs_regions = staticmethod(flash_attention.uses_flash_attention)
    tensors_in = staticmethod(kv_cache.tensors_in)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._row_finder = flash_attention.RowFinder()

    @staticmethod
    def finish_subclass(subclass: Any, base: type, *, has_limit: bool) -> None:
        if inspect.isfunction(save := inspect.getattr_static(base, "save_pretrained", None)):
            subclass.save_pretrained = saving.with_whole_weights(save)
        gradient_checkpointing.restore(subclass)
        if has_limit:
            gradient_checkpointing.take_over(subclass)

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
        self, region: nn.Module, kind: type, args: Any, kwargs: Any, *, whole: bool = False
    ) -> Iterator[tuple[Any, Any]]:
        # Inside a graph, a gradient hook on a router's logits would be passed by, and raises.
        size = self.config.sequence_parallel_size
        is_whole = self.config.compacts_tokens or size > 1
        is_split = (
            whole
            and size > 1
            and isinstance(next(iter([*args, *kwargs.values()]), None), SplitTensor)
        )
        with (
            kv_cache.bound_to_block(region, (*args, *kwargs.values())),
            output_capture.collected_apart(region) if is_whole else contextlib.nullcontext(),
            flash_attention.heads_divided_by(size) if is_split else contextlib.nullcontext(),
        ):
            yield self._row_finder.prepare(region, kind, args, kwargs)

    def arguments_to_repeat(self, region: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        fork = functools.partial(kv_cache.fork_for_block, region)
        return tuple(map(fork, args)), {name: fork(value) for name, value in kwargs.items()}
