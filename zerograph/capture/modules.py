"""Gives each module a subclass in which a parameter's attribute is a marker inside a forward."""

import contextlib
import copy
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from zerograph import _torch
from zerograph.capture.adapter import Adapter
from zerograph.capture.backend import Frames
from zerograph.capture.module_state import (
    ModuleState,
    ParameterSetGuard,
    ParameterTable,
    call_forward,
    call_instance_forward,
    call_module,
    sees_weights,
)
from zerograph.capture.regions import Role, choose_roles, find_members, find_stacks
from zerograph.comm.sharder import require_own_shard
from zerograph.errors import UnsupportedError
from zerograph.forward_context import ForwardContext
from zerograph.offload.storage_tiers import KINDS, folder_of
from zerograph.passes.markers import READ
from zerograph.quantized.modules import attribute_for, pack_entries
from zerograph.state import ZeroState, lookup
from zerograph.tokens.forwards import Tokens
from zerograph.tokens.stacks import Stack

_IN_A_FORWARD = types.SimpleNamespace(
    zero_state=types.SimpleNamespace(context=ForwardContext(is_running=True)),
    sharded_params={},
    role=None,
    admit_thread=lambda: None,
)


class _ProvisionalState(ModuleState):
    """The state that `Init` gives a module. See [Note: provisional compilation] in compile.py."""


class _EagerFrames(Frames):
    """Captures nothing."""

    def compiled(self, function: Any, *_: Any, **__: Any) -> Any:
        return function


def install(
    model: nn.Module,
    zero_state: ZeroState,
    parameter_guard: ParameterSetGuard,
    *,
    provisional: bool = False,
) -> None:
    """Make the model's calls and parameter reads go through its `ZeroState`."""
    _refuse_ddp()
    sharded_params = {sharded.master: sharded for sharded in zero_state.sharded_params}
    roles = choose_roles(model, zero_state.config.capture_mode)
    frames = (_EagerFrames if provisional else Frames)(zero_state.config.backend, len(roles))
    adapter = Adapter.registered(zero_state.config)
    has_limit = zero_state.config.memory_limit is not None
    adapter.install(model, (block for stack in find_stacks(roles) for block in stack))
    tokens = _tokens_of(model, zero_state, roles)
    for name, module in list(model.named_modules()):
        if module is not model and not list(module.parameters()):
            continue
        table = _torch.own_parameters(module)
        own = {n: sharded_params[p] for n, p in table.items() if p is not None}
        if own:
            table = ParameterTable(table, own)
            _torch.set_own_parameters(module, table)
            own = table.in_place
        # Undoes `module.compile()`: the whole model is compiled now.
        vars(module).pop("_compiled_call_impl", None)
        role = roles.get(module, Role.INLINE)
        label = f"'{name}' ({type(module).__name__})" if name else type(module).__name__
        vars(module)["_zerograph"] = (_ProvisionalState if provisional else ModuleState)(
            zero_state, parameter_guard, frames, adapter, tokens, own, role, name, label
        )
        base = _torch.module_class_under_parametrizations(module)
        attributes = tuple((attribute_for(module, name), name) for name in own)
        subclass = _subclass(base, attributes, has_limit)
        subclass = _provisional_subclass(subclass, base) if provisional else subclass
        _torch.set_class_under_parametrizations(module, subclass)
        parameter_guard.modules.add(module)


def _tokens_of(model: nn.Module, zero_state: ZeroState, roles: dict[nn.Module, Role]) -> Tokens:
    stacks, parents = {}, dict[str, str]()
    config = zero_state.config
    needs_stacks = config.compacts_tokens or config.sequence_parallel_size > 1
    found = find_members(model, roles) if needs_stacks else {}
    for parent, members in found.items():
        blocks = {name: each for name, each in members.items() if roles.get(each) is Role.REGION}
        stacks[parent] = Stack(list(blocks.values()), [n for n in members if n not in blocks])
        parents |= dict.fromkeys(blocks, parent)
    constants = {n for module in model.modules() for n in vars(module).values() if type(n) is int}
    stacks = stacks if config.compacts_tokens else {}
    return Tokens(config, zero_state.runtime, stacks, parents, constants)


def uninstall(module: nn.Module) -> None:
    """Make one module of a compiled model a plain one for good."""
    if vars(module).pop("_zerograph", None) is not None and isinstance(module, _Sharded):
        _use_own_class(module)
        _torch.set_own_parameters(module, dict(_torch.own_parameters(module)))


@contextlib.contextmanager
def uninstalled(model: nn.Module) -> Iterator[None]:
    """Give the modules their own classes back for a while."""
    ours: list[Any] = [(m, type(m)) for m in model.modules() if isinstance(m, _Sharded)]
    for module, _ in ours:
        module._zerograph.is_unwrapped = True
        _use_own_class(module)
    try:
        yield
    finally:
        for module, kind in ours:
            module._zerograph.is_unwrapped, module.__class__ = False, kind
            # A recurrent layer has cached the whole weights meanwhile.
            vars(module).get("_flat_weights", []).clear()


def _use_own_class(module: nn.Module) -> None:
    subclass = _torch.module_class_under_parametrizations(module)
    _torch.set_class_under_parametrizations(module, _without_mixin(subclass))


def _without_mixin(kind: type) -> type:
    """Return the class as it would be without `_Sharded` among its ancestors.

    A script may have given a module a subclass of ours. That one is changed in place, since the
    `super()` calls in its methods name it.
    """
    if "_zerograph_base" in vars(kind):
        return vars(kind)["_zerograph_base"]  # type: ignore[no-any-return]
    if issubclass(kind, _Sharded):
        kind.__bases__ = tuple(map(_without_mixin, kind.__bases__))
    return kind


def module_state_of(module: object, *, provisional: bool = False) -> ModuleState | None:
    """Return the module's state if it is part of a compiled model, or of a `provisional` one."""
    module_state: ModuleState | None = getattr(module, "__dict__", {}).get("_zerograph")
    return module_state if provisional or type(module_state) is not _ProvisionalState else None


class _Sharded:
    """The methods that all modules of a compiled model get, ahead of their own."""

    # Only a module that traced code makes, such as a slice of a Sequential, has none of its own.
    _zerograph: ModuleState = cast(ModuleState, _IN_A_FORWARD)

    def __init_subclass__(cls) -> None:
        """Keeps a base's own hook from registering the class, or wrapping its forward, again."""

    def _compiled_call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
        module_state = self._zerograph
        if not module_state.zero_state.context.is_running:
            return module_state.enter(call_module, self, args, kwargs)
        # A forward on the instance, such as a hub kernel's, bypasses the one that compiles.
        if (
            module_state.role is Role.REGION
            and not torch.compiler.is_compiling()
            and "forward" in vars(self)
        ):
            return module_state.run_region(call_instance_forward, type(self), self, args, kwargs)
        return self._call_impl(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Say that more micro-steps follow. Reductions wait as far as stage and budget allow."""
        return self._zerograph.zero_state.no_sync()

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        """Return a compiled copy with shards of its own. All ranks call this together."""
        guard = self._zerograph.parameter_guard
        if guard.catch_up(self._zerograph.zero_state):
            return copy.deepcopy(self, memo)
        self._zerograph.zero_state.require_whole_model("copy.deepcopy")
        with uninstalled(self):
            twin = copy.deepcopy(self, memo)
        guard.compile_copy(twin)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._zerograph.zero_state.__reduce_ex__(protocol)

    def register_buffer(self: Any, name: str, tensor: Any, *args: Any, **kwargs: Any) -> None:
        """Take a master back when a forward removes the parametrization that it put on a weight."""
        table = _torch.own_parameters(self)
        if name in getattr(table, "compiled", ()) and sees_weights(self._zerograph.zero_state):
            table[name] = table.compiled[name].master  # type: ignore[attr-defined]
        else:
            super().register_buffer(name, tensor, *args, **kwargs)  # type: ignore[misc]

    def named_parameters(self: Any, *args: Any, **kwargs: Any) -> Any:
        if sees_weights(self._zerograph.zero_state):
            return _named_weights(self, *args, **kwargs)
        return super().named_parameters(*args, **kwargs)  # type: ignore[misc]

    def get_parameter(self: Any, target: str) -> Any:
        """Inside a forward, return the whole weight, which is no `Parameter`."""
        if sees_weights(self._zerograph.zero_state):
            path, _, name = target.rpartition(".")
            module = self.get_submodule(path)
            if hasattr(module, "_zerograph") and name in module._zerograph.sharded_params:
                return getattr(module, name)
        return super().get_parameter(target)  # type: ignore[misc]

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `to`, `cuda` and `float` do. They are welcome where they change no master.

        DeepSpeed's clients also cast a model to its compute dtype, which changes no result, and
        move it to the host when they are done, which offloads it until its next use. Between
        `Init` and `compile`, a model can move there too, and take any dtype.
        """
        zero_state: ZeroState = self._zerograph.zero_state
        provisional = isinstance(self._zerograph, _ProvisionalState)
        can_offload = (zero_state.has_engine or provisional) and self._zerograph.is_root
        offloads = False
        conversions: list[tuple[Tensor, Callable[[Tensor], Tensor]]] = []
        for name, parameter in self.named_parameters(recurse=recurse):
            if type(parameter) is nn.Parameter and lookup(parameter) is None:
                # It has been added since the model was compiled.
                conversions.append((parameter, fn))
                continue
            probe = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
            result = fn(probe)
            dtypes = probe.dtype, zero_state.has_engine and zero_state.config.compute_dtype
            if provisional and result.dtype != probe.dtype:
                conversions.append((parameter, operator.methodcaller("to", result.dtype)))
            offloads = can_offload and result.is_cpu and not probe.is_cpu
            if not offloads and (
                result.device != probe.device or not (provisional or result.dtype in dtypes)
            ):
                raise UnsupportedError(
                    f"'{name}' cannot become {result.dtype} on {result.device} after "
                    f"zerograph.{'Init' if provisional else 'compile'}. Convert the model before, "
                    "or set 'precision'."
                )
        with torch.no_grad():
            for parameter, convert in conversions:
                gradient, parameter.grad = parameter.grad, None
                parameter.data = convert(parameter.data)
                parameter.grad = None if gradient is None else convert(gradient)
        if offloads:
            zero_state.offload_states(KINDS, "cpu", folder_of(zero_state.config, masters=False))
            return self
        for member in self.modules() if recurse else [self]:
            buffers = _torch.own_buffers(member)
            buffers.update({name: fn(b) for name, b in buffers.items() if b is not None})
        return self

    def _load_from_state_dict(
        self: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """Takes whole tensors as well as DTensors."""
        module_state, zero_state = self._zerograph, self._zerograph.zero_state
        pack_entries(self, state, prefix)
        for name, parameter in _torch.own_parameters(self).items():
            value, key = state.get(prefix + name), prefix + name
            if not isinstance(value, Tensor) or name not in module_state.sharded_params:
                continue
            if isinstance(value, DTensor):
                value = zero_state.reshard(module_state.sharded_params[name].index, value)
                if isinstance(parameter, DTensor):
                    require_own_shard(key, value, parameter)
            # Loading is no reason to widen a frozen weight that is stored in 16 bits.
            is_narrow = parameter.dtype != module_state.sharded_params[name].spec.master_dtype
            stays_narrow = is_narrow and not parameter.requires_grad
            state[key] = value.to(parameter.dtype) if stays_narrow else value
        # The shards must stay the tensors that the runtime and the optimizer hold.
        metadata = {**metadata, "assign_to_params_buffers": False}
        super()._load_from_state_dict(state, prefix, metadata, *args)  # type: ignore[misc]


class _ShardedRecurrent(_Sharded):
    """torch's recurrent layers cache their weights, which would pin a unit's buffer."""

    @property
    def _flat_weights(self: Any) -> list[Tensor]:
        return [getattr(self, name) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Tensor]) -> None:
        pass

    def _update_flat_weights(self) -> None:
        pass

    def flatten_parameters(self) -> None:
        pass

    def check_input(self: Any, input: Tensor, batch_sizes: Tensor | None) -> None:
        """Accept an input of another dtype under `precision`, since the layer's op casts it."""
        dtype = self._zerograph.zero_state.config.compute_dtype or input.dtype
        super().check_input(input.to(dtype), batch_sizes)  # type: ignore[misc]


def _weight_property(name: str) -> property:
    def weight(module: Any) -> Any:
        module_state = module._zerograph
        if name not in module_state.sharded_params:
            return vars(module)[name] if name in vars(module) else module.__getattr__(name)
        if torch.compiler.is_compiling() and sees_weights(module_state.zero_state):
            sharded = module_state.sharded_params[name]
            weight, split = READ(sharded.handle, sharded.description), sharded.model_parallel
            return weight if split is None else split.for_forward(weight)
        return module_state.read(name)

    # Pruning replaces the parameter with a plain attribute.
    def assign(module: Any, value: Any) -> None:
        vars(module)[name] = value

    def delete(module: Any) -> None:
        del vars(module)[name]

    _torch.skip_frame(weight.__code__)
    return property(weight, assign, delete)


@functools.cache
def _subclass(base: Any, attributes: tuple[tuple[str, str], ...], has_limit: bool) -> Any:
    """One class for all modules of a kind, so that one graph serves them all.

    Each of the attributes is given with the name of the parameter that it reads.
    """

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        module_state = self._zerograph
        if not module_state.zero_state.context.is_running:
            # Lightning keeps this method on the instance, where a change of class leaves it.
            if module_state.is_unwrapped:
                return base.forward(self, *args, **kwargs)
            return module_state.enter(call_forward, self, args, kwargs)
        if not torch.compiler.is_dynamo_compiling():
            module_state.admit_thread()
        role = module_state.role
        if role in (None, Role.INLINE) or (role is Role.REGION and torch.compiler.is_compiling()):
            # Dynamo cannot trace `base.forward` for a class under `allow_in_graph`, nor on torch
            # 2.11 in a module that traced code has made.
            return super(_Sharded, self).forward(*args, **kwargs)  # type: ignore[misc]
        return module_state.run_apart(base, self, args, kwargs)

    @functools.wraps(base.__init__)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        # A new module, as `type(module)(...)` and slicing make, is no part of a compiled model.
        if torch.compiler.is_compiling():
            # torch 2.11 cannot trace `base.__init__` of its own modules.
            super(_Sharded, self).__init__(*args, **kwargs)
        else:
            self.__class__ = base
            base.__init__(self, *args, **kwargs)

    # After a graph break, the frame to compile is the module's own and not one of these.
    methods: Any = initialize, forward, _Sharded._compiled_call_impl, _Sharded.named_parameters
    for method in (*methods, _Sharded.get_parameter):
        _torch.skip_frame(method.__code__)
    members = {
        **{attribute: _weight_property(name) for attribute, name in attributes},
        "__init__": initialize,
        "forward": forward,
        "_zerograph_forward": forward,
        "_zerograph_base": base,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
    }
    if inspect.isfunction(generate := inspect.getattr_static(base, "generate", None)):
        members["generate"] = _generating_together(generate)
    mixin = _ShardedRecurrent if issubclass(base, nn.RNNBase) else _Sharded
    subclass = type(base)(base.__name__, (mixin, base), members)
    Adapter.registered.finish_subclass(subclass, base, has_limit=has_limit)
    return subclass


class _EqualToBase(type):
    """Scripts prepare a model with tests such as `type(module) == nn.Linear`, which must hold."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is vars(cls).get("_equal_to", cls)

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_equal_to", cls))

    def __setattr__(cls, name: str, value: Any) -> None:
        """Keep a patch of the class for the time after `compile`."""
        if "_equal_to" in vars(cls) and not name.startswith(("__abstract", "_abc_")):
            setattr(cls.__bases__[0], name, value)
        else:
            super().__setattr__(name, value)


@functools.cache
def _provisional_subclass(compiled: type, base: Any) -> Any:
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass = type(_EqualToBase.__name__, (_EqualToBase, type(base)), {})
    members |= {"_zerograph_base": base, "_equal_to": base}
    return metaclass(base.__name__, (compiled,), members)


def _named_weights(
    module: nn.Module, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """`named_parameters`, with whole weights."""
    seen = set()
    members: Any = [(prefix, module)]
    if recurse:
        members = module.named_modules(prefix=prefix, remove_duplicate=remove_duplicate)
    for path, member in members:
        sharded_params = member._zerograph.sharded_params if hasattr(member, "_zerograph") else {}
        for name, sharded in sharded_params.items():
            if not (remove_duplicate and sharded in seen):
                seen.add(sharded)
                yield path + ("." if path else "") + name, getattr(member, name)


def _generating_together(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `generate`, so that a rank that ends early shadows the others' collectives."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        zero_state = self._zerograph.zero_state
        if zero_state.in_forward:
            return generate(self, *args, **kwargs)
        if self._zerograph.parameter_guard.catch_up(zero_state):
            return type(self).generate(self, *args, **kwargs)
        with zero_state.runtime.forward(f"{type(self).__name__}.generate", training=False):
            return generate(self, *args, **kwargs)

    _torch.skip_frame(wrapper.__code__)
    return functools.wraps(generate)(wrapper)


def capture_by_blocks(model: nn.Module) -> bool:
    """Capture each block by itself from now on, and return whether the model has blocks."""
    roles = choose_roles(model, "blocks")
    for module, role in roles.items():
        module._zerograph.role = role  # type: ignore[union-attr]
    return bool(roles)


@functools.cache
def _refuse_ddp() -> None:
    """Make DDP raise for a model with a compiled part."""
    register_module_module_registration_hook(_check_wrapper)


def _check_wrapper(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if not isinstance(parent, nn.parallel.DistributedDataParallel) or child is None:
        return
    ignored = getattr(child, "_ddp_params_and_buffers_to_ignore", ())
    if any(lookup(p) and name not in ignored for name, p in child.named_parameters()):
        raise UnsupportedError(
            "DistributedDataParallel cannot wrap a compiled model, which averages its gradients "
            "itself. Leave DDP out. In Lightning, leave zerograph.compile out instead, choose "
            "strategy='deepspeed_stage_3', and start the script with zerograph run."
        )
