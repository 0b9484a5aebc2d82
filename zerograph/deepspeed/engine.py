"""The engine: DeepSpeed's loop over a compiled model and a `zerograph.Optimizer`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import zerograph
from zerograph.capture.lookup import Wrapper, unwrapped, zero_state_of
from zerograph.config import DTYPES, batch_sizes, values
from zerograph.deepspeed import comm, engine_checkpoints, zero
from zerograph.deepspeed.engine_log import EngineLog
from zerograph.errors import ConfigError, UnsupportedError
from zerograph.optim.loss_scale import ScaledBackward
from zerograph.state import ZeroState
from zerograph.unshard.state_dict import whole_state_dict

_NO_BATCH_SIZE = (
    "'train_micro_batch_size_per_gpu' and 'train_batch_size' are both missing or 'auto', and the "
    "batch size is needed. Set one of them."
)


class DeepSpeedDataLoader(DataLoader[Any]):
    """A plain loader. Each epoch has the same order, until `data_sampler.set_epoch` is called."""

    data_sampler = property(lambda self: self.sampler)


def loader_problems(dataset: Any, batches: batch_sizes.Batches, ranks: int) -> list[str]:
    """List why no loader can be made of this dataset."""
    problems = [] if batches.micro else [_NO_BATCH_SIZE]
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    is_stream = isinstance(dataset, IterableDataset)
    if ranks > 1 if is_stream else not is_indexed:
        problems.append(
            f"'training_data' is a {type(dataset).__name__}, which cannot be split between the "
            "ranks by index. Pass a dataset with a length, or build the loader yourself."
        )
    return problems


def _getter(read: Callable[[zerograph.Config], Any]) -> Callable[..., Any]:
    """Make one of the engine's methods that return a setting."""
    return lambda engine: read(engine._settings)


class DeepSpeedEngine(Wrapper):
    """What `initialize` returns. An attribute that it lacks is the model's."""

    def __init__(
        self,
        model: nn.Module,
        config: Mapping[str, Any],
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        takes_slices: bool = False,
        logs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.module = model
        self.training = model.training
        self.config = config
        self.collate_fn = collate_fn
        self.optimizer: zerograph.Optimizer | None = None
        self.lr_scheduler: Any = None
        self.training_dataloader: DeepSpeedDataLoader | None = None
        self.micro_steps = 0  # how often `step` was called
        self.global_steps = 0  # how many of those calls were at a boundary, skipped ones included
        self.global_samples = self.skipped_steps = 0

        zero_state = zero_state_of(model)
        zero_state.attach_engine()
        self._settings = zero_state.config
        communicator = zero_state.communicator
        self.device = communicator.device
        self.data_parallel_group = communicator.group
        self.sequence_parallel_size = size = self._settings.sequence_parallel_size
        self.dp_world_size, self.world_size = communicator.size // size, comm.get_world_size()
        # With Ulysses' slices, each rank loads batches of its own, and DeepSpeed sums the gradients
        # of a group's losses. Otherwise a group's ranks load one batch, and have one loss.
        self._summed_ranks, self._ranks_per_loader = (size, 1) if takes_slices else (1, size)
        self.global_rank, self.local_rank = comm.get_rank(), comm.get_local_rank()

        self._batches = batch_sizes.solve(vars(zero_state.config), communicator.size)
        self._boundary: bool | None = None
        self._stepped = self._destroyed = False
        self._micro_batches = 0  # the calls of `backward` since the latest update
        self._log = EngineLog(logs or {}, self._batches.whole, self.device)
        self.monitor, self.tput_timer = self._log.monitor, self._log.throughput
        if takes_slices:
            zero_state.monitor.take_slices()
        if self._settings.stage == 3:
            zero.add_attributes(model)

    @property
    def _zero_state(self) -> ZeroState:
        return zero_state_of(self.module)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_") or not hasattr(self.module, name):
                raise
        return getattr(self.module, name)

    @property
    def skipped_steps(self) -> int:
        """How many steps found a gradient that is not finite. Reading it may wait for the GPU."""
        return self._other_skips + (self.optimizer.skipped_steps if self.optimizer else 0)

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        self._other_skips: int = count - (self.optimizer.skipped_steps if self.optimizer else 0)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        parameters = super().parameters(recurse)
        return zero.EngineParameters(self.module, parameters) if recurse else parameters

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._require_alive()
        ScaledBackward.forget_failed()
        (zero_state := self._zero_state).scale_gradients_by(self._missing_scale)
        with self._log.forward(zero_state, self.global_steps):
            return self.module(*args, **kwargs)

    def scale(self, loss: Tensor) -> Tensor:
        """Return the loss as `backward` scales it. In fp16, a plain `.backward()` needs that."""
        return self._scaled_up(loss / self._batches.micro_steps)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Run a backward, and return the loss divided by `gradient_accumulation_steps`."""
        loss = loss / self._batches.micro_steps if scale_wrt_gas else loss
        scaled = self._scaled_up(loss)
        self._micro_batches += 1
        as_it_is = self.is_gradient_accumulation_boundary() or self._zero_state.coalescing
        with contextlib.nullcontext() if as_it_is else self._zero_state.no_sync():
            scaled.backward(retain_graph=retain_graph)
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call this after every micro-batch. At a boundary it updates, clears and schedules."""
        optimizer = self._require_optimizer()
        if self._zero_state.coalescing or self._zero_state.in_no_sync:
            block = "coalesce_grad_reduction" if self._zero_state.coalescing else "no_sync"
            raise UnsupportedError(f"engine.step cannot run inside {block}. Step after the block.")
        self._stepped, samples = False, self.global_samples
        is_managed = self.managed_gradient_accumulation()
        if self.is_gradient_accumulation_boundary() or not is_managed:
            with self._log.timing("step"):
                optimizer.step()
            optimizer.zero_grad()
            # The optimizer may have only some of the parameters.
            self.module.zero_grad()
            self._stepped = True
            self.global_steps += 1
            micro_batches = self._batches.micro_steps if is_managed else self._micro_batches
            self.global_samples += (self._batches.micro or 0) * self.dp_world_size * micro_batches
            self._micro_batches = 0
            if self.lr_scheduler is not None and not optimizer.step_was_skipped:
                self.lr_scheduler.step(**(lr_kwargs or {}))
        self.micro_steps += 1
        self._log.end_micro_step()
        if self._stepped:
            self._log.end_step(self, samples)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """As `model.no_sync()`, at any stage."""
        return self._zero_state.no_sync()

    @contextlib.contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """As `zerograph.coalesce_grad_reduction`. It leaves the boundary flag as it was."""
        before = self._boundary
        try:
            with self._zero_state.coalesce():
                yield
        finally:
            self._boundary = before

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates. Unmanaged, any backward may have another after it."""
        if self._boundary is not None:
            return self._boundary
        if not self.managed_gradient_accumulation():
            return False
        return (self.micro_steps + 1) % self._batches.micro_steps == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Override the count of micro-steps until this is called again. `None` ends that."""
        if not self.managed_gradient_accumulation():
            raise UnsupportedError(
                "With 'managed_gradient_accumulation' off, each step() is a boundary. Remove this "
                "call, or that key."
            )
        self._boundary = None if is_boundary is None else bool(is_boundary)

    def was_step_applied(self) -> bool:
        """Whether the latest `step` changed the weights."""
        return self._stepped and not (self.optimizer and self.optimizer.step_was_skipped)

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> float | None:
        """Return the latest update's norm before clipping, as a float that also has `.item()`."""
        norm = self.optimizer.grad_norm if self.optimizer else None
        return None if norm is None else np.float64(norm)

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[Any], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DeepSpeedDataLoader:
        """Build a loader of this rank's share of the dataset, shuffled on the route `"train"`."""
        sizes = self._batches._replace(micro=batch_size or self._batches.micro)
        loaders = self._zero_state.communicator.size // self._ranks_per_loader
        if problems := loader_problems(dataset, sizes, loaders):
            raise ConfigError.of(problems)
        if data_sampler is None and not isinstance(dataset, IterableDataset):
            rank, shuffle = self._zero_state.rank // self._ranks_per_loader, route == "train"
            data_sampler = DistributedSampler(dataset, loaders, rank, shuffle)
        on_gpu = self.device.type == "cuda"
        return DeepSpeedDataLoader(
            dataset,
            sizes.micro,
            sampler=data_sampler,
            collate_fn=collate_fn or self.collate_fn,
            drop_last=self._settings.dataloader_drop_last,
            pin_memory=pin_memory and on_gpu,
            num_workers=2 * on_gpu if num_local_io_workers is None else num_local_io_workers,
        )

    save_checkpoint = engine_checkpoints.save_checkpoint
    load_checkpoint = engine_checkpoints.load_checkpoint
    save_16bit_model = save_fp16_model = engine_checkpoints.save_16bit_model

    def _consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Return the whole state dict on the first rank, and `None` on others. It is collective."""
        state = whole_state_dict(
            self.module, rank0_only=True, as_computed=True, frozen=not exclude_frozen_parameters
        )
        self._zero_state.note_state_dict(given=(is_first := self._zero_state.rank == 0))
        return state if is_first else None

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Whether the config asks a trainer to save whole weights beside its checkpoints."""
        block = self.config.get("zero_optimization")
        return isinstance(block, Mapping) and any(
            str(key).endswith("_weights_on_model_save") and values.is_on(value)
            for key, value in block.items()
        )

    def empty_partition_cache(self) -> None:
        """At stage 3, release all gathered weights and free the idle buffers."""
        if self._settings.stage == 3:
            self._zero_state.free_buffers()

    def offload_states(
        self,
        include: Any = None,
        device: Any = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
        nvme_path: Any = None,
    ) -> None:
        """As `zerograph.offload_states`. It always blocks, and pins only its staging buffers."""
        if getattr(device, "value", device) != "none":
            zerograph.offload_states(self.module, include, device, nvme_path)

    def reload_states(self, non_blocking: bool = False) -> None:
        zerograph.reload_states(self.module)

    def destroy(self) -> None:
        """Free the optimizer's state, the gradients and the gathered weights. The shards stay."""
        if self.optimizer is not None:
            self._other_skips, self._stepped = self.skipped_steps, self.was_step_applied()
            self.optimizer.state.clear()
            self.optimizer.load_own_state({})
        self.optimizer = self.lr_scheduler = self.training_dataloader = None
        if not self._destroyed:
            self._zero_state.drop_gradients()
            self._zero_state.free_buffers()
        self._destroyed = True

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """The model is compiled already."""

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of micro-steps so that a step has this many samples."""
        sizes = train_batch_size, self.train_micro_batch_size_per_gpu()
        fields = dict(zip(batch_sizes.NAMES, sizes, strict=False))
        zerograph.Config(**fields)  # type: ignore[arg-type]
        if problems := batch_sizes.problems_with(fields, self.dp_world_size):
            raise ConfigError.of(problems)
        self._batches = batch_sizes.solve(fields, self.dp_world_size)
        self.tput_timer.batch_size = self._batches.whole

    def train_micro_batch_size_per_gpu(self) -> int:
        if self._batches.micro is None:
            raise ConfigError(_NO_BATCH_SIZE)
        return self._batches.micro

    def train_batch_size(self) -> int:
        return self._batches.whole or self.train_micro_batch_size_per_gpu()

    def gradient_accumulation_steps(self) -> int:
        return self._batches.micro_steps

    def get_data_parallel_rank(self) -> int:
        return self._zero_state.rank // self.sequence_parallel_size

    def steps_per_print(self) -> float | None:
        return self._log.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        return self._log.is_timed

    def get_wall_clock_timers(self) -> dict[str, float]:
        """Return the milliseconds that `wall_clock_breakdown` had at the latest `step`."""
        return self._log.latest_times

    managed_gradient_accumulation = _getter(lambda config: config.managed_gradient_accumulation)
    gradient_clipping = _getter(lambda config: config.gradient_clipping or 0.0)
    zero_optimization_stage = _getter(lambda config: config.stage)
    zero_optimization = _getter(lambda config: config.stage > 0)
    fp16_enabled = _getter(lambda config: config.precision == "fp16")
    bfloat16_enabled = _getter(lambda config: config.precision == "bf16")
    torch_autocast_enabled = _getter(lambda config: config.torch_autocast is not None)
    torch_autocast_dtype = _getter(lambda config: DTYPES.get(config.torch_autocast or ""))

    def _scaled_up(self, loss: Tensor) -> Tensor:
        summed = loss if self._summed_ranks == 1 else loss * self._summed_ranks
        scaled = ScaledBackward.mark(self._require_optimizer().scale(summed))
        self._log.before_backward(loss, scaled)
        return scaled

    def _missing_scale(self) -> float:
        """Return the factor that a plain `loss.backward()` lacks, which DeepSpeed applies too."""
        if ScaledBackward.is_running or self.optimizer is None:
            return 1.0
        return self.optimizer.loss_scale * self._summed_ranks / self._batches.micro_steps

    def _require_optimizer(self) -> zerograph.Optimizer:
        self._require_alive()
        if self.optimizer is None:
            raise ConfigError(
                "This engine has no optimizer. Add 'optimizer' to the config, or pass one to "
                "initialize."
            )
        return self.optimizer

    def _require_alive(self) -> None:
        if self._destroyed:
            raise UnsupportedError("This engine was destroyed. Call initialize for a new one.")


class DeepSpeedOptimizer(zerograph.Optimizer):
    """A `zerograph.Optimizer` with the members of DeepSpeed's optimizers that scripts use."""

    offload_states, reload_states = DeepSpeedEngine.offload_states, DeepSpeedEngine.reload_states
    module = property(lambda self: unwrapped(self._model))
    dynamic_loss_scale = property(lambda self: self._scale.dynamic)

    @property
    def loss_scaler(self) -> Any:
        """A copy of the loss scale's state."""
        scale = self._scale
        return SimpleNamespace(cur_scale=scale.value, loss_scale=scale.value, dynamic=scale.dynamic)

    @property
    def parameter_offload(self) -> Any:
        """The hooks that TRL removes while it generates, and adds again. There are none here."""
        return SimpleNamespace(
            module=self.module,
            forward_hooks=[],
            backward_hooks=[],
            _register_deepspeed_module=lambda module: None,
        )
