"""A module's link to its compiled model, and what happens around an outermost forward."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from zerograph import _torch
from zerograph.capture.adapter import Adapter
from zerograph.capture.backend import Frames
from zerograph.capture.blocks import WholeBlock, run_as_one_graph
from zerograph.capture.input_casts import InputCasts, casts_for
from zerograph.capture.loss_chunking import LossChunking
from zerograph.capture.regions import Role
from zerograph.config import DTYPES
from zerograph.errors import UnsupportedError, ZerographError
from zerograph.forward_context import Block, ForwardContext
from zerograph.passes.loss_op import summed_loss
from zerograph.runtime.eager import SavedWeights, read_weight, user_hooks_saved_tensors
from zerograph.sharded_param import ShardedParam
from zerograph.state import ZeroState, lookup
from zerograph.tokens.batch import named_arguments
from zerograph.tokens.forwards import Tokens
from zerograph.tokens.sequence_group import SplitTensor

_INTEGERS = torch.int64, torch.int32, torch.bool


class ParameterSetGuard:
    """Compiles a model again when parameters were added, removed, replaced or reshaped.

    Attributes:
        compile_again: Takes the model and the name of a parameter that has changed.
        compile_copy: Compiles a copy of the model, or of a part of it, with the same settings.
        modules: Those that have a `ModuleState`, whether or not they are still in the model.
        is_substituted: Whether `functional_call` had put other tensors in at the latest look.
    """

    def __init__(
        self,
        model: nn.Module,
        compile_again: Callable[[nn.Module, str], None],
        compile_copy: Callable[[nn.Module], None],
    ) -> None:
        self.compile_again, self.compile_copy = compile_again, compile_copy
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.is_substituted = False
        self._model = weakref.ref(model)
        self._expected = self._parameters(model)
        self._tables = self._table_ids(model)

    def catch_up(self, zero_state: ZeroState) -> bool:
        """Compile the model again if it has other parameters now, and return whether it has."""
        model = self._model()
        if model is None or zero_state.unsharded:
            return False
        tables = self._table_ids(model)
        outdated = zero_state.outdated_params()
        is_same = tables == self._tables and not outdated
        self.is_substituted = not is_same and _torch.in_functional_call()
        if is_same or self.is_substituted:
            return False
        found = self._parameters(model)
        names = sorted(found.keys() | self._expected.keys())
        changed = outdated + [n for n in names if found.get(n) is not self._expected.get(n)]
        if changed:
            self.compile_again(model, changed[0])
        self._tables = tables
        return bool(changed)

    @staticmethod
    def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
        return dict(nn.Module.named_parameters(model, remove_duplicate=False))

    @staticmethod
    def _table_ids(model: nn.Module) -> list[int]:
        ids: list[int] = []
        modules = [model]
        for module in modules:
            ids += map(id, _torch.own_parameters(module).values())
            modules += (child for child in _torch.own_modules(module).values() if child is not None)
        return ids


class ParameterTable(dict[str, Any]):
    """A module's `_parameters`, which notes where another tensor has taken a master's place.

    `functional_call` and parametrizations change the table in the middle of a forward.

    Attributes:
        in_place: The parameters whose masters are in the table, by name.
    """

    def __init__(self, table: dict[str, Any], sharded_params: dict[str, ShardedParam]) -> None:
        super().__init__(table)
        self.compiled = sharded_params
        self.in_place = dict(sharded_params)

    @torch.compiler.disable
    def __setitem__(self, name: str, tensor: Any) -> None:
        sharded = self.compiled.get(name)
        # transformers puts this rank's parts here during a forward, and then what it had read.
        if sharded and sharded.model_parallel and _torch.is_dtensor(tensor):
            tensor = sharded.master if sharded.zero_state.in_forward else tensor
        super().__setitem__(name, tensor)
        if name in self.compiled and tensor is self.compiled[name].master:
            self.in_place[name] = self.compiled[name]
        else:
            self.in_place.pop(name, None)

    @torch.compiler.disable
    def update(self, tensors: Mapping[str, Any]) -> None:  # type: ignore[override]
        for name, tensor in tensors.items():
            self[name] = tensor

    @torch.compiler.disable
    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        self.in_place.pop(name, None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


Call = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class ModuleState:
    """Connects one module to its model's `ZeroState`, and runs its forward in the module's role.

    Attributes:
        sharded_params: The module's own parameters whose masters are in its table, by name.
        name: Its name in the model, which is empty for the root.
    """

    def __init__(
        self,
        zero_state: ZeroState,
        parameter_guard: ParameterSetGuard,
        frames: Frames,
        adapter: Adapter,
        tokens: Tokens,
        sharded_params: dict[str, ShardedParam],
        role: Role,
        name: str,
        label: str,
    ) -> None:
        self.zero_state = zero_state
        self.label = label  # what the log calls the module
        self.sharded_params = sharded_params
        self.role = role
        self.name, self.is_root = name, not name
        self.is_unwrapped = False
        self.parameter_guard = parameter_guard
        self._frames, self._adapter, self._tokens = frames, adapter, tokens
        # Those of the module and its children, found when it is first called by itself.
        self._units: frozenset[int] | None = None
        self._whole: WholeBlock | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of an unwrapped module is a plain one."""
        return (type(None), ()) if self.is_unwrapped else self.zero_state.__reduce_ex__(protocol)

    def admit_thread(self) -> None:
        """Count a thread that calls a submodule as part of the running forward."""
        if not sees_weights(self.zero_state):
            if self.is_root:
                raise UnsupportedError(
                    f"Two threads run a forward of {self.label} at once, and would release each "
                    "other's weights. Put a lock around the calls, or use one thread."
                )
            self.zero_state.context.admit_thread()

    @torch.compiler.disable
    def read(self, name: str) -> Tensor:
        """Return the value of a parameter's attribute, in code that Dynamo is not tracing."""
        sharded = self.sharded_params[name]
        with (
            _torch.without_mode(self.zero_state.context.loss_chunking),
            _torch.without_modes(InputCasts),
        ):
            return eager_view(self.zero_state, sharded.index, sharded.master)

    @torch.compiler.disable
    def enter(self, call: Call, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run an outermost forward."""
        zero_state, recomputing = self.zero_state, _torch.in_backward()
        if not recomputing and self.parameter_guard.catch_up(zero_state):
            return (
                module(*args, **kwargs) if call is call_module else module.forward(*args, **kwargs)
            )
        kwargs = _without_repeats(args, kwargs)
        context = self._new_context(module, args, kwargs, recomputing)
        micro_batch = zero_state.micro_batch
        zero_state.set_context(context, micro_batch)
        # A checkpoint's recomputation must save what its forward saved. A submodule's forward
        # ran eagerly and straight under the checkpoint's hooks, so both do just that.
        plain = not self.is_root and _torch.saved_tensor_hooks() is not None
        bracket = self._recomputation() if recomputing else self._forward(module, args, kwargs)
        is_training = torch.is_grad_enabled() and not (recomputing or context.is_eager)
        if micro_batch is not None and is_training and micro_batch.can_share():
            bracket = micro_batch.sharing(bracket, module, args, kwargs)
        length = None if context.tokens is None else context.tokens.changing_length
        with (
            # A checkpoint restores the autocast of its forward by itself.
            contextlib.nullcontext() if recomputing else autocast_of(zero_state),
            _torch.outside_functorch_at_both_ends(bracket),
            contextlib.nullcontext() if plain else self._saving_no_weights(),
        ):
            if self.role is Role.INLINE and (self.is_root or not (plain or recomputing)):
                call = self._compiled(call, id(self))
            try:
                with (
                    context.running(self.label),
                    _torch.tracing_settings(self._frames.most_graphs),
                    _torch.dynamic_size(length),
                    _torch.before_tracing(self._log_trace),
                    context.input_casts or contextlib.nullcontext(),
                ):
                    output = call(module, args, kwargs)
            except Exception as error:
                cause = _torch.backend_failure(error)
                if isinstance(cause, ZerographError):
                    raise cause from None
                raise
            finally:
                if context.tokens is not None and not recomputing:
                    context.tokens.end()
        return output

    @torch.compiler.disable
    def run_apart(self, base: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run the forward of an eager parent or of a region, whose own class is `base`."""
        context = self.zero_state.context
        if self.role is Role.EAGER_PARENT:
            if context.tokens is None or self.name not in self._tokens.stacks:
                return self._run_eager_parent(base, module, args, kwargs)
            arguments = named_arguments(base.forward, args, kwargs)
            with context.tokens.in_stack(self.name, module, arguments) as end:
                output = self._run_eager_parent(base, module, args, kwargs)
                end(self._adapter.tensors_in(output))
            return output
        result = self.run_region(_call_region, base, module, args, kwargs)
        # The loss reads the weight again, which would run a parametrization twice.
        is_linear = base.forward is nn.Linear.forward and not parametrize.is_parametrized(module)
        is_linear &= not isinstance(result, SplitTensor)
        if context.loss_chunking is not None and is_linear and args:

            def loss(*operands: Any) -> Any:
                return self.run_region(_call_loss, base, module, (args[0], *operands), {})

            context.loss_chunking.follow(result, args[0], loss)
        return result

    def _run_eager_parent(self, base: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        context = self.zero_state.context
        may_chunk = torch.is_grad_enabled() or self.zero_state.memory_limit is not None
        if not (self.is_root and may_chunk) or context.is_eager:
            output = base.forward(module, *args, **kwargs)
            self._let_others_catch_up(module)
            return output
        # The root's head is a graph of its own, and its loss is eager code.
        with context.chunking_loss(LossChunking()):
            return base.forward(module, *args, **kwargs)

    @torch.compiler.disable
    def run_region(self, call: Any, kind: type, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run a compiled copy of `call`, whose graphs all modules of this kind share."""
        self._let_others_catch_up(module)
        if self._tokens.group is not None:
            args, kwargs = self._with_split_input(kind, args, kwargs)
        limit = self.zero_state.memory_limit
        is_planned = limit is not None and self.name in limit.blocks and torch.is_grad_enabled()
        # A block under a checkpoint of the model's own is recomputed already.
        is_planned = is_planned and not (_torch.in_checkpoint() or _torch.in_functorch())
        if is_planned or self.name in self._tokens.parents:
            output = self._run_block(call, kind, module, args, kwargs, is_planned=is_planned)
        else:
            output = self._run_compiled(call, kind, module, args, kwargs)
        # A reentrant checkpoint makes the next block's autograd node before that block pauses.
        self._let_others_catch_up(module)
        return output

    def _with_split_input(self, kind: type, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Split a block's hidden states, or an embedding's ids, unless they are split already."""
        context, first = self.zero_state.context, next(iter([*args, *kwargs.values()]), None)
        if context.tokens is None or not isinstance(first, Tensor) or _torch.runs_eagerly():
            return args, kwargs
        is_hidden = self.name in self._tokens.parents and first.dim() > 2
        is_ids = issubclass(kind, nn.Embedding) and first.dim() == 2
        if not (is_hidden if first.is_floating_point() else is_ids):
            return args, kwargs
        with _torch.outside_selective_checkpoint(), _torch.without_mode(context.loss_chunking):
            split = context.tokens.split(first, self.name)
        if args:
            return (split, *args[1:]), kwargs
        return args, {**kwargs, next(iter(kwargs)): split}

    def _run_compiled(
        self,
        call: Any,
        kind: Any,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        *,
        whole: bool = False,
    ) -> Any:
        context, activations = self.zero_state.context, self.zero_state.runtime.activations
        with (
            activations.offloading(activations.enabled and not user_hooks_saved_tensors()),
            context.in_region(self.label),
            _torch.without_mode(context.loss_chunking),
            # A checkpoint's recomputation must get the graph that its forward got.
            _torch.oldest_graph_first(),
            self._adapter.around_region(module, kind, args, kwargs, whole=whole) as arguments,
        ):
            return self._compiled(call, (kind, whole))(kind.forward, module, *arguments)

    def _run_block(
        self, call: Any, kind: type, module: nn.Module, args: Any, kwargs: Any, *, is_planned: bool
    ) -> Any:
        """Run a block on the tokens that it needs, and if planned at the memory limit's level."""
        zero_state, run = self.zero_state, functools.partial(self._run_compiled, call, kind, module)
        context, visit = zero_state.context, None
        output: list[Any] = []
        if context.tokens is not None and self.name in self._tokens.parents:
            visit = context.tokens.visit(self.name, (args, kwargs))
        is_captured = not (context.is_eager or _torch.runs_eagerly())
        # A recomputation must get the graph that its forward got.
        if is_captured and (kind not in self._frames.broken or (visit and visit.compaction)):
            block = Block(self.name if is_planned else None, visit)
            output, cause = run_as_one_graph(
                zero_state, block, functools.partial(run, args, kwargs, whole=True)
            )
            if cause is not None:
                self._frames.broken.add(kind)
                zero_state.compile_log.broken_block(self.label, cause)
        if visit is not None:
            visit.end(is_one_graph=is_captured and kind not in self._frames.broken)
        if output or not is_planned:
            return output[0] if output else run(args, kwargs)

        def repeat(args: Any, kwargs: Any) -> Any:
            if zero_state.in_forward:
                return run(args, kwargs)
            return self.enter(lambda _, *arguments: run(*arguments), module, args, kwargs)

        self._whole = self._whole or WholeBlock(zero_state, self.name)
        return self._whole.run(zero_state, self._adapter, module, run, repeat, (args, kwargs))

    @property
    def most_graphs(self) -> int:
        """How many graphs one piece of the model's code may need."""
        return self._frames.most_graphs

    def _let_others_catch_up(self, module: nn.Module) -> None:
        """Under `accumulate`, wait here for the other micro-batches of the group."""
        if (micro_batch := self.zero_state.micro_batch) is not None:
            tokens = None if _torch.in_backward() else self.zero_state.context.tokens
            with contextlib.nullcontext() if tokens is None else tokens.paused():
                micro_batch.pause_at(module)

    def _new_context(
        self, module: nn.Module, args: Any, kwargs: Any, recomputing: bool
    ) -> ForwardContext:
        latest, dtype = self.zero_state.context, self.zero_state.config.compute_dtype
        if recomputing:
            return latest.for_recomputation(of_region=self.role is Role.REGION)
        self._adapter.begin_forward()
        is_eager = self._needs_eager(args, kwargs) or self.parameter_guard.is_substituted
        arguments = named_arguments(type(module).forward, args, kwargs)
        # A script that embeds its ids itself passes the same tokens to the model next.
        if torch.is_grad_enabled() and not isinstance(module, nn.Embedding):
            self.zero_state.monitor.count_batch(arguments)
        return ForwardContext(
            is_eager=is_eager,
            is_training=torch.is_grad_enabled(),
            input_casts=latest.input_casts or casts_for((args, kwargs), dtype),
            tokens=None if is_eager else self._tokens.begin_forward(arguments),
        )

    def _compiled(self, call: Any, user: Hashable) -> Any:
        zero_state = self.zero_state
        if zero_state.context.is_eager:
            return call
        return self._frames.compiled(call, user, zero_state.config.has_variants)

    def _log_trace(self) -> None:
        self.zero_state.compile_log.forward(self.zero_state.context.take_label())

    def _needs_eager(self, args: Any, kwargs: Any) -> bool:
        """Whether this forward must not be captured, since a graph's backward has no derivative.

        A gradient penalty shows only in the backward. So a forward whose input is a leaf that
        requires a gradient runs eagerly, until a backward has shown that there is no penalty.
        """
        zero_state = self.zero_state
        if _torch.in_functorch():
            if zero_state.config.stage == 3:
                raise UnsupportedError(
                    f"A transform of torch.func cannot pass through {self.label} at stage 3, whose "
                    "weights are released as it goes. Use torch.autograd.grad, or stage 2."
                )
            return True
        if zero_state.config.stage == 3 or zero_state.differentiates_twice is False:
            return False
        inputs = (value for value in (*args, *kwargs.values()) if type(value) is Tensor)
        leaf = next((tensor for tensor in inputs if tensor.requires_grad and tensor.is_leaf), None)
        if leaf is None or not torch.is_grad_enabled():
            return False
        if zero_state.differentiates_twice is None:
            alive = weakref.ref(zero_state)

            def note(_: Tensor) -> None:
                hook.remove()
                if (zero_state := alive()) is not None:
                    zero_state.note_input_gradient(has_graph=torch.is_grad_enabled())

            hook = leaf.register_hook(note)
        return True

    @contextlib.contextmanager
    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> Iterator[None]:
        zero_state, runtime = self.zero_state, self.zero_state.runtime
        zero_state.refresh()
        training = torch.is_grad_enabled() and bool(runtime.trainable)
        try:
            with runtime.forward(f"a forward of {type(module).__name__}", training=training):
                zero_state.require_consistent()
                zero_state.run_guards()
                if (memory := zero_state.memory) is not None:
                    memory.begin_forward(module, (args, kwargs), training=training)
                zero_state.read_eagerly.clear()
                if self._units is None:
                    found = filter(None, map(lookup, nn.Module.parameters(module)))
                    self._units = frozenset(
                        p.spec.unit for p in found if p.zero_state is zero_state
                    )
                runtime.begin_forward(self._units, training=training)
                # Hooks of the user's would take the copies for the tensors themselves.
                offloads = zero_state.config.offload_activations and not user_hooks_saved_tensors()
                with runtime.activations.offloading(offloads and runtime.copy_engine.separate):
                    yield
                runtime.end_forward(backward_follows=training)
                if memory is not None:
                    memory.end_forward()
        except BaseException:
            # A second error would hide the first.
            with contextlib.suppress(Exception):
                runtime.abandon_forward()
            raise

    @contextlib.contextmanager
    def _recomputation(self) -> Iterator[None]:
        with _torch.outside_selective_checkpoint():
            self.zero_state.runtime.enter_backward()
        try:
            yield
        finally:
            self.zero_state.runtime.gatherer.detach()

    def _saving_no_weights(self) -> contextlib.AbstractContextManager[Any]:
        runtime, releases = self.zero_state.runtime, self.zero_state.config.stage == 3
        may_offload = self.zero_state.memory_limit is not None and runtime.copy_engine.separate
        if (releases or may_offload or runtime.activations.enabled) and torch.is_grad_enabled():
            return SavedWeights(runtime, releases)
        return contextlib.nullcontext()


def _without_repeats(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give an alias to each keyword whose integer tensor is an earlier argument too, as labels are.

    Dynamo would trace again for such a call, and can raise a `KeyError` as it explains why.
    """
    seen, distinct = set(map(id, args)), dict(kwargs)
    for name, value in kwargs.items():
        if id(value) in seen and type(value) is Tensor and value.dtype in _INTEGERS:
            distinct[name] = value.detach()
        seen.add(id(value))
    return distinct


def sees_weights(zero_state: ZeroState) -> bool:
    """Whether the calling code is part of a running forward, and not some other thread."""
    context = zero_state.context
    if not context.is_running or torch.compiler.is_dynamo_compiling():
        return context.is_running
    return threading.get_ident() in context.threads or _torch.in_backward()


def eager_view(zero_state: ZeroState, param: int, sharded: Tensor) -> Tensor:
    """The whole weight in a forward or a checkpoint's recomputation, else the sharded one."""
    in_forward = sees_weights(zero_state)
    if not (in_forward or (_torch.in_backward() and torch.is_grad_enabled())):
        return sharded
    with _torch.outside_selective_checkpoint(), _torch.outside_functorch():
        if not in_forward:
            zero_state.runtime.enter_backward()
        zero_state.read_eagerly.add(param)
        weight = read_weight(zero_state.runtime, param)
        if (split := zero_state.layout.specs[param].model_parallel) is None:
            return weight
        return split.for_forward(weight.as_subclass(Tensor))


# Between two graphs these run as plain Python, and are no frames to compile.
_torch.skip_frame(sees_weights.__code__)
_torch.skip_frame_and_callees(ModuleState.admit_thread.__code__)


def call_module(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`module(...)`, with its hooks."""
    return module(*args, **kwargs)


def call_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`module.forward(...)`, from inside any checkpoint that its class puts around it."""
    return type(module)._zerograph_forward(module, *args, **kwargs)  # type: ignore[attr-defined]


def call_instance_forward(_: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """The forward that is set on the instance, with the module's hooks."""
    return module._call_impl(*args, **kwargs)


def _call_region(forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Dynamo could not look `forward` up on a class under `allow_in_graph`, as diffusers has."""
    return forward(module, *args, **kwargs)


def _call_loss(_: Any, head: Any, args: Any, kwargs: Any) -> Tensor:
    return summed_loss(args[0], head.weight, head.bias, *args[1:])


def autocast_of(zero_state: ZeroState) -> contextlib.AbstractContextManager[Any]:
    """Return the autocast that the config asks for."""
    if (name := zero_state.config.torch_autocast) is None:
        return contextlib.nullcontext()
    return torch.autocast(zero_state.device.type, DTYPES[name])
