"""The settings of one compiled model, and of its training."""

import copy
import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from zerograph.config import rules
from zerograph.errors import ConfigError, bad_value
from zerograph.quantities import parse_bytes

Precision = Literal["fp32", "bf16", "fp16"]
Backend = Literal["inductor", "eager"]
Capture = Literal["auto", "blocks", "model"]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Config:
    """How to shard and run a model.

    Attributes:
        stage: The ZeRO stage, 0 to 3.
        precision: The dtype to compute in. `None` keeps the model's own dtypes.
        torch_autocast: Run each forward under `torch.autocast` to this dtype.
        backend: `"eager"` runs the same schedule without generating kernels.
        capture: Trace the `"model"` as a whole, or its equal `"blocks"` once for all.
            `"auto"` does the latter for stacks of eight or more.
        memory_budget: Bytes a rank may spend on gathered weights, unreduced gradients and
            transfer buffers, beyond what its stage holds by definition: a number, a size such
            as `"20GiB"`, or `"auto"`. `None` takes the smallest window that still overlaps.
        memory_limit: The most that all tensors on a rank's device may take: bytes, a
            size, or `"auto"` for what the device has. Blocks are recomputed as far as needed.
        padding_free: Compute no position that the forward's `attention_mask` leaves out.
        prefix_sharing: Compute the beginning that several rows of a batch share only once.
        sequence_parallel_size: Runs of so many ranks get one batch, and split its positions.
        timeout: Seconds to wait for another rank.
        persistence_threshold: Parameters with fewer elements travel together, once a forward.
        prefetch: How many units are gathered ahead of the one in use.
        passes: Passes of your own, as functions or `"module:function"`. They run last.
        leaf_modules: Modules that are never cut into several units: classes, class names, or
            module names or their endings.
        grad_accum_dtype: The dtype of `p.grad` beside an fp32 master. `None` means fp32.
        communication_data_type: The dtype in which gradients travel. `None` loses nothing.
        shard_size: Shard inside runs of this many ranks, and replicate across them.
        hpz_partition_size: At stage 3, gather inside runs of this many ranks after the first time.
        quantized_weights: Gather weights as int8.
        quantized_gradients: Send gradients as int4, first inside a node and then between nodes.
        ranks_per_node: `None` takes torchrun's.
        offload_optimizer: Keep the optimizer's state on the `"cpu"` or on `"nvme"`.
        offload_ratio: The share of the trained parameters for which that holds.
        offload_update: On the `"host"`, which then has their masters and gradients too, or on the
            `"device"`, through which the state is streamed.
        offload_param: At stage 3, keep the masters on the `"cpu"` or on `"nvme"`.
        offload_activations: Keep large saved tensors on the host until the backward needs them.
        activation_threshold: The bytes from which a saved tensor is large.
        nvme_path: The folder for the files.
        param_nvme_path: Another folder for the masters' files.
        direct_io: Read and write the files past the page cache.
        zenflow: Update each matrix's most important columns at every step, and the rest later.
        topk_ratio: The share of the columns that are picked.
        select_strategy: Whether `select_interval` counts `"step"`s or `"epoch"`s.
        select_interval: The steps or epochs from one selection of columns to the next.
        steps_per_epoch: `None` takes it from the engine's data loader, or else 100.
        update_interval: The steps from one update on the host to the next, or `"auto"`.
        auto_ratio: The share of the matrices that must be due for that.
        overlap_step: Run that update in the background, and install it when the next is due.
        full_warm_up_rounds: The first steps, which update all columns.
        gradient_clipping: The largest global norm. `None` and 0 do not clip.
        max_skipped_steps: `zerograph.Optimizer` raises after skipping so many steps in a row.
        loss_scale: In fp16, a static scale. With 0 it is dynamic, by the next five fields.
        initial_scale_power: The scale starts at 2 to this power.
        loss_scale_window: It doubles after this many steps without an overflow.
        hysteresis: It halves from this many overflows on.
        consecutive_hysteresis: Whether any clean step restarts that count, or only growth.
        min_loss_scale: An overflow that would halve this scale raises.
        optimizer: What to build if none is given: `{"type": "AdamW", "params": {"lr": 1e-4}}`.
        scheduler: The learning rate's scheduler to build, in the same form.
        train_batch_size: For the engine: the product of the next two and the number of ranks.
        train_micro_batch_size_per_gpu: The samples in one rank's forward.
        gradient_accumulation_steps: The micro-steps in one optimizer step.
        managed_gradient_accumulation: If false, each `engine.step()` updates.
        dataloader_drop_last: Whether the engine's loader leaves out a short last batch.
    """

    stage: int = field(default=3, metadata=rules.STAGE)
    precision: Precision | None = field(default=None, metadata=rules.DTYPE)
    torch_autocast: Literal["bf16", "fp16"] | None = field(default=None, metadata=rules.AUTOCAST)
    backend: Backend = field(default="inductor", metadata=rules.one_of("inductor", "eager"))
    capture: Capture = field(default="auto", metadata=rules.one_of("auto", "blocks", "model"))
    memory_budget: int | str | None = field(default=None, metadata=rules.BUDGET)
    memory_limit: int | str | None = field(default=None, metadata=rules.BUDGET)
    padding_free: bool = field(default=False, metadata=rules.SWITCH)
    prefix_sharing: bool = field(default=False, metadata=rules.SWITCH)
    sequence_parallel_size: int = field(default=1, metadata=rules.POSITIVE)
    timeout: float = field(default=600, metadata=rules.SECONDS)
    persistence_threshold: int = field(default=100_000, metadata=rules.COUNT)
    prefetch: int = field(default=1, metadata=rules.COUNT)
    passes: Sequence[Callable[..., Any] | str] = field(default=(), metadata=rules.PASSES)
    leaf_modules: Sequence[type | str] = field(default=(), metadata=rules.MODULES)
    grad_accum_dtype: Precision | None = field(default=None, metadata=rules.DTYPE)
    communication_data_type: Precision | None = field(default=None, metadata=rules.DTYPE)

    shard_size: int | None = field(default=None, metadata=rules.SIZE)
    hpz_partition_size: int = field(default=1, metadata=rules.POSITIVE)
    quantized_weights: bool = field(default=False, metadata=rules.SWITCH)
    quantized_gradients: bool = field(default=False, metadata=rules.SWITCH)
    ranks_per_node: int | None = field(default=None, metadata=rules.SIZE)

    offload_optimizer: Literal["cpu", "nvme"] | None = field(default=None, metadata=rules.TIER)
    offload_ratio: float = field(default=1, metadata=rules.SHARE)
    offload_update: Literal["host", "device"] = field(
        default="host", metadata=rules.one_of("host", "device")
    )
    offload_param: Literal["cpu", "nvme"] | None = field(default=None, metadata=rules.TIER)
    offload_activations: bool = field(default=False, metadata=rules.SWITCH)
    activation_threshold: int = field(default=2**20, metadata=rules.COUNT)
    nvme_path: str | os.PathLike[str] | None = field(default=None, metadata=rules.PATH)
    param_nvme_path: str | os.PathLike[str] | None = field(default=None, metadata=rules.PATH)
    direct_io: bool = field(default=False, metadata=rules.SWITCH)

    zenflow: bool = field(default=False, metadata=rules.SWITCH)
    topk_ratio: float = field(default=0.1, metadata=rules.POSITIVE_SHARE)
    select_strategy: Literal["auto", "step", "epoch"] = field(
        default="auto", metadata=rules.one_of("auto", "step", "epoch")
    )
    select_interval: int | Literal["auto"] = field(default="auto", metadata=rules.INTERVAL)
    steps_per_epoch: int | None = field(default=None, metadata=rules.SIZE)
    update_interval: int | Literal["auto"] = field(default="auto", metadata=rules.INTERVAL)
    auto_ratio: float = field(default=0.99, metadata=rules.SHARE)
    overlap_step: bool = field(default=False, metadata=rules.SWITCH)
    full_warm_up_rounds: int = field(default=0, metadata=rules.COUNT)

    gradient_clipping: float | None = field(default=None, metadata=rules.OPTIONAL_AMOUNT)
    max_skipped_steps: int | None = field(default=100, metadata=rules.SIZE)
    loss_scale: float = field(default=0, metadata=rules.AMOUNT)
    initial_scale_power: int = field(default=16, metadata=rules.EXPONENT)
    loss_scale_window: int = field(default=1000, metadata=rules.POSITIVE)
    hysteresis: int = field(default=2, metadata=rules.COUNT)
    consecutive_hysteresis: bool = field(default=False, metadata=rules.SWITCH)
    min_loss_scale: float = field(default=1, metadata=rules.AMOUNT)
    optimizer: Mapping[str, Any] | None = field(default=None, hash=False, metadata=rules.RECIPE)
    scheduler: Mapping[str, Any] | None = field(default=None, hash=False, metadata=rules.RECIPE)

    train_batch_size: int | None = field(default=None, metadata=rules.SIZE)
    train_micro_batch_size_per_gpu: int | None = field(default=None, metadata=rules.SIZE)
    gradient_accumulation_steps: int | None = field(default=None, metadata=rules.SIZE)
    managed_gradient_accumulation: bool = field(default=True, metadata=rules.SWITCH)
    dataloader_drop_last: bool = field(default=False, metadata=rules.SWITCH)

    def __post_init__(self) -> None:
        values = {name: getattr(self, name) for name in FIELDS}
        problems = [
            bad_value(name, value, remedy)
            for name, value in values.items()
            if (remedy := expected_of(name, value))
        ]
        if problems := problems or contradictions(values):
            raise ConfigError.of(problems)
        # torch's clocks overflow at 292 years.
        object.__setattr__(self, "timeout", min(self.timeout, 10**9))
        for name in ("passes", "leaf_modules"):
            object.__setattr__(self, name, tuple(values[name]))
        for name in PATHS:
            object.__setattr__(self, name, values[name] and os.fspath(values[name]))
        for name in ("optimizer", "scheduler"):
            if values[name] is not None:
                object.__setattr__(self, name, copy.deepcopy(dict(values[name])))

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return DTYPES[self.precision] if self.precision else None

    @property
    def scales_loss(self) -> bool:
        """Whether the model computes in fp16, whose gradients need a loss scale."""
        return "fp16" in (self.precision, self.torch_autocast)

    @property
    def needs_scaled_loss(self) -> bool:
        """Whether that scale is, or may become, other than 1."""
        return self.scales_loss and self.loss_scale != 1

    @property
    def budget_bytes(self) -> int | None:
        """The bytes that `memory_budget` names, unless it is `None` or `"auto"`."""
        return parse_bytes(str(self.memory_budget))

    @property
    def limit_bytes(self) -> int | None:
        """The bytes that `memory_limit` names, unless it is `None` or `"auto"`."""
        return parse_bytes(str(self.memory_limit))

    @property
    def capture_mode(self) -> Capture:
        """`capture`, where `"auto"` means blocks if each gets its own level or its own tokens."""
        by_block = self.has_variants or self.sequence_parallel_size > 1
        return "blocks" if self.capture == "auto" and by_block else self.capture

    @property
    def compacts_tokens(self) -> bool:
        """Whether a block may compute fewer tokens than it is given."""
        return self.padding_free or self.prefix_sharing

    @property
    def has_variants(self) -> bool:
        """Whether each call of a graph chooses among several compilations of it."""
        return self.memory_limit is not None or self.compacts_tokens

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain data, with passes and classes by their names."""
        return {name: getattr(self, name) for name in FIELDS} | {
            "passes": [name_of_pass(own) for own in self.passes],
            "leaf_modules": sorted(str(getattr(x, "__name__", x)) for x in self.leaf_modules),
        }


RULES = {each.name: each.metadata for each in dataclasses.fields(Config)}
FIELDS = tuple(RULES)
# The fields that may differ between the ranks.
PATHS = "nvme_path", "param_nvme_path"


def expected_of(name: str, value: Any) -> str | None:
    """Say what a field should be if this value is invalid, and return `None` if it is valid."""
    rule = RULES[name]
    return None if rule["is_valid"](value) else rule["expected"]


def contradictions(values: Mapping[str, Any]) -> list[str]:
    """List the values that contradict each other, at any number of ranks."""
    problems = []
    precision, gradients = values.get("precision"), values.get("grad_accum_dtype")
    if {precision, gradients} == {"bf16", "fp16"}:
        problems.append(
            f"'grad_accum_dtype' is '{gradients}', and the precision is '{precision}'. "
            f"Set it to '{precision}' or 'fp32'."
        )
    if values.get("sequence_parallel_size", 1) > 1:
        problems += [
            f"'{name}' does not work with 'sequence_parallel_size' above 1. Leave one of them out."
            for name in ("padding_free", "prefix_sharing")
            if values.get(name)
        ]
        if values.get("capture") == "model":
            problems.append(
                "'sequence_parallel_size' splits the tokens of blocks that are captured by "
                "themselves, and 'capture' is 'model'. Leave 'capture' out."
            )
    whole = values.get("train_batch_size")
    factors = {
        name: values[name]
        for name in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        if values.get(name)
    }
    if whole and whole % math.prod(factors.values()):
        terms = " times ".join(f"'{name}' ({size})" for name, size in factors.items())
        problems.append(
            f"'train_batch_size' is {whole}, which is no multiple of {terms}. "
            "Change one, or leave one out."
        )
    return problems + _offload_contradictions(values)


def _offload_contradictions(values: Mapping[str, Any]) -> list[str]:
    problems = [
        f"'{name}' goes to 'nvme', and there is no 'nvme_path'. Set it to a folder on that disk."
        for name in ("offload_optimizer", "offload_param")
        if values.get(name) == "nvme" and not any(map(values.get, PATHS))
    ]
    needs = {
        "'offload_optimizer'": values.get("offload_optimizer"),
        "a stage above 0": values.get("stage"),
        "an offload 'ratio' of 1": values.get("offload_ratio", 1) == 1,
        "'offload_update' on the host": values.get("offload_update") != "device",
    }
    lacking = " and ".join(need for need, is_met in needs.items() if not is_met)
    if values.get("zenflow") and lacking:
        problems.append(f"'zenflow' needs {lacking}. Set that, or remove 'zenflow'.")
    strategy, interval = (values.get(f"select_{name}", "auto") for name in ("strategy", "interval"))
    if values.get("zenflow") and strategy == "auto" and interval != "auto":
        problems.append(
            f"ZenFlow's 'select_interval' is {interval}, and 'select_strategy' does not say what "
            "that counts. Set the strategy to 'step' or 'epoch', or the interval to 'auto'."
        )
    return problems


def name_of_pass(own: Callable[..., Any] | str) -> str:
    """The name by which errors and `--after-pass` know a pass."""
    if isinstance(own, str):
        return own.rpartition(":")[2]
    return str(getattr(getattr(own, "func", own), "__name__", type(own).__name__))
