"""The 8-bit optimizers of bitsandbytes and torchao on shards, with the libraries' own kernels.

[Note: blocks and shards]
Both libraries flatten a parameter, and keep one scale for each block of 256 elements of its state.
Blocks that started anew in each shard would make the results depend on the world size. So they stay
those of the whole parameter: the 8-bit codes are sharded as the parameter is, the scales are
sharded evenly, and a rank updates the blocks whose scales it has. Where those are its shard, as
they are for most layers, nothing is sent. Otherwise an all-to-all lends it the elements that it
lacks, and another returns them.
"""

import functools
import inspect
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.optim.sharded_update import ShardedUpdate, ShardGroup, by_shard_group, state_spec
from zerograph.optim.update import Member, inherits, member_slices, twin_of
from zerograph.sharding.layout import ParamSpec

# The shards that are exchanged together have at most so many elements, or are one larger shard.
_ROUND_ELEMENTS = 8 << 20


class _Blocks(NamedTuple):
    """Relates the ranks' shards of a parameter to their runs of whole blocks.

    The flattened parameter repeats a period, in which each rank in turn holds `width` elements or
    what is left. A parameter that is sharded on dimension 0 is a single period.
    """

    numel: int
    period: int
    width: int
    run: int  # elements in the blocks of a rank
    ranks: int

    @classmethod
    def of(cls, spec: ParamSpec, block_size: int) -> "_Blocks":
        inner, ranks = math.prod(spec.shape[spec.dim + 1 :]), spec.sharding.shard_group.size
        run = -(-spec.numel // (block_size * ranks)) * block_size
        return cls(spec.numel, spec.shape[spec.dim] * inner, spec.rows * inner, run, ranks)

    @property
    def are_the_shards(self) -> bool:
        return self.period == self.numel and self.width == self.run

    def held(self, holder: int, updater: int) -> range:
        """Return the positions in one rank's flattened shard that lie in another's blocks."""
        first, width = self._place(holder)

        def before(element: int) -> int:
            periods, rest = divmod(min(element, self.numel), self.period)
            return periods * width + min(max(rest - first, 0), width)

        return range(before(updater * self.run), before((updater + 1) * self.run))

    def positions(self, updater: int, device: torch.device) -> Tensor | None:
        """Say where in a rank's blocks its elements belong, unless they arrive in order."""
        if self.period == self.numel:
            return None
        parts = [torch.empty(0, dtype=torch.int64, device=device)]
        for holder, held in _transfers(self, updater)[1]:
            first, width = self._place(holder)
            local = torch.arange(held.start, held.stop, device=device)
            parts.append(local // width * self.period + local % width + first - updater * self.run)
        return torch.cat(parts)

    def _place(self, holder: int) -> tuple[int, int]:
        first = min(holder * self.width, self.period)
        return first, min(self.width, self.period - first)


_Ranges = list[tuple[int, range]]


@functools.lru_cache(maxsize=4096)
def _transfers(blocks: _Blocks, own: int) -> tuple[_Ranges, _Ranges]:
    """List by peer the ranges of this rank's shard that it lends, and of theirs that it borrows."""
    lent = [(peer, held) for peer in range(blocks.ranks) if (held := blocks.held(own, peer))]
    borrowed = [(peer, held) for peer in range(blocks.ranks) if (held := blocks.held(peer, own))]
    return lent, borrowed


class _EightBitUpdate(ShardedUpdate):
    """Gives the library flat tensors of whole blocks. See [Note: blocks and shards]."""

    # The state's key for each moment, and for its scales. Without those, the moment is a float.
    scale_keys: ClassVar[dict[str, str]]
    # The dtype of such a moment, unless it is the master's.
    float_dtype: ClassVar[torch.dtype | None] = None
    block_size: int

    @abstractmethod
    def _run_library(self, member: Member, master: Tensor, state: dict[str, Any]) -> None:
        """Step a flat tensor that has a gradient and this state, and count the step there."""

    def state_specs(self, spec: ParamSpec, keys: Collection[str]) -> dict[str, ParamSpec]:
        specs = {}
        for key, scale_key in self.scale_keys.items():
            dtype = torch.uint8 if scale_key in keys else self.float_dtype or spec.master_dtype
            specs[key] = state_spec(spec, dtype, spec.shape, spec.dim)
            blocks = -(-spec.numel // self.block_size)
            specs[scale_key] = state_spec(spec, torch.float32, [blocks], 0)
        return {key: specs[key] for key in keys if key in specs}

    def communicates(self, member: Member) -> bool:
        if not member.is_split or _Blocks.of(member.spec, self.block_size).are_the_shards:
            return False
        keys = self.optimizer.state.get(member.parameter) or self.new_keys(member)
        return any(key in keys for key in self.scale_keys.values())

    def sent_bytes(self, members: Sequence[Member]) -> list[int]:
        sent = []
        for member in members:
            transfers = _transfers(_Blocks.of(member.spec, self.block_size), 0)
            lent, borrowed = (sum(len(held) for peer, held in side if peer) for side in transfers)
            codes = len(self.scale_keys.keys() & set(self.new_keys(member)))
            size = member.spec.master_dtype.itemsize
            # The gradient does not come back.
            sent.append(lent * (2 * size + codes) + borrowed * (size + codes))
        return sent

    def run(self, members: Sequence[Member]) -> None:
        exchanged = []
        for member in members:
            self._state(member)
            if self.communicates(member):
                exchanged.append(member)
                continue
            shards = self._flat_shards(member)
            self._update(member, shards)
            if not member.master.is_contiguous():
                member.master.copy_(shards["master"].view(member.master.shape))
        for ranks, split in by_shard_group(exchanged).items():
            for batch in member_slices(split, _ROUND_ELEMENTS):
                self._run_round(ranks, batch)

    def _state(self, member: Member) -> dict[str, Any]:
        """Return the parameter's state, which the first step creates."""
        return self.state_of(member, step=torch.zeros((), device="cpu"))

    def _flat_shards(self, member: Member) -> dict[str, Tensor]:
        state = self.optimizer.state[member.parameter]
        shards = {key: _torch.local_tensor(state[key]) for key in self.scale_keys if key in state}
        shards |= {"master": member.master, "gradient": member.gradient}
        return {key: shard.reshape(-1) for key, shard in shards.items()}

    def _update(self, member: Member, flats: Mapping[str, Tensor]) -> None:
        state = self.optimizer.state[member.parameter]
        if not flats["master"].numel():
            state["step"] += 1
            return
        scales = {k: _torch.local_tensor(state[k]) for k in self.scale_keys.values() if k in state}
        moments = {key: flats[key] for key in self.scale_keys if key in state}
        master, local = flats["master"].detach(), state | scales | moments
        master.grad = flats["gradient"].detach()
        self._run_library(member, master, local)
        state["step"] = local["step"]

    def _run_round(self, ranks: ShardGroup, members: Sequence[Member]) -> None:
        # For each dtype, the pieces with their keys and their peers.
        lent: dict[torch.dtype, list[tuple[str, int, Tensor]]] = defaultdict(list)
        borrowed: dict[torch.dtype, list[tuple[str, int, Tensor]]] = defaultdict(list)
        staged: list[dict[str, Tensor]] = []
        for member in members:
            ours, theirs = _transfers(_Blocks.of(member.spec, self.block_size), ranks.position)
            peers, lengths = [peer for peer, _ in theirs], [len(held) for _, held in theirs]
            staged.append({})
            for key, shard in self._flat_shards(member).items():
                staged[-1][key] = flat = shard.new_empty(sum(lengths))
                lent[shard.dtype] += [(key, peer, shard[at.start : at.stop]) for peer, at in ours]
                pieces = zip(peers, flat.split(lengths), strict=True)
                borrowed[shard.dtype] += [(key, peer, piece) for peer, piece in pieces]

        for dtype in lent:
            there = ([(peer, part) for _, peer, part in side[dtype]] for side in (lent, borrowed))
            ranks.all_to_all("the blocks of an 8-bit optimizer", dtype, *there)
        for member, flats in zip(members, staged, strict=True):
            self._update_in_order(member, flats, ranks.position)
        for dtype in lent:
            sides = borrowed[dtype], lent[dtype]
            back = ([(peer, part) for key, peer, part in s if key != "gradient"] for s in sides)
            ranks.all_to_all("the updated blocks of an 8-bit optimizer", dtype, *back)

    def _update_in_order(self, member: Member, flats: Mapping[str, Tensor], own: int) -> None:
        """Update blocks whose elements lie in the order of the ranks that have sent them."""
        positions = _Blocks.of(member.spec, self.block_size).positions(own, flats["master"].device)
        if positions is None:
            self._update(member, flats)
            return
        ordered = {k: torch.empty_like(v).index_copy_(0, positions, v) for k, v in flats.items()}
        self._update(member, ordered)
        for key in flats.keys() - {"gradient"}:
            torch.index_select(ordered[key], 0, positions, out=flats[key])


class BitsAndBytesUpdate(_EightBitUpdate):
    """The step of bitsandbytes' optimizers, with state in 8 bits or in 32."""

    scale_keys: ClassVar = {"state1": "absmax1", "state2": "absmax2"}
    float_dtype, block_size = torch.float32, 256
    # The state's key for each moment's table of 256 values, and the optimizer's name for it.
    _TABLES: ClassVar = {"absmax1": ("qmap1", "dynamic"), "absmax2": ("qmap2", "udynamic")}

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        # The library's buffers by parameter and key, or `None` where it pages nothing. It never
        # frees one, so a state that is loaded later moves into the same buffer.
        self._pages: dict[tuple[int, str], Tensor | None] = {}

    def problem(self) -> str | None:
        name = type(self.optimizer).__name__
        if self._moments() is None or self.optimizer.args.max_unorm > 0:
            return (
                f"bitsandbytes' {name} needs whole tensors, and each rank holds only a shard. "
                "Use its AdamW8bit or Lion8bit without 'max_unorm', or stage 0."
            )
        return None

    @functools.cached_property
    def can_be_offloaded(self) -> bool:  # type: ignore[override]
        return bool(self.optimizer.args.optim_bits == 32)

    def new_keys(self, member: Member) -> Collection[str]:
        optimizer = self.optimizer
        if not optimizer.initialized:
            optimizer.check_overrides()
        config = optimizer.get_config(member.number, member.position, member.group)
        keys = self._moments() or []
        if config["optim_bits"] == 8 and member.spec.numel >= config["min_8bit_size"]:
            return [*keys, *(self.scale_keys[key] for key in keys)]
        return keys

    def state_specs(self, spec: ParamSpec, keys: Collection[str]) -> dict[str, ParamSpec]:
        tables = [key for key, _ in self._TABLES.values() if key in keys]
        specs = {key: state_spec(spec, torch.float32, [256], None) for key in tables}
        return super().state_specs(spec, keys) | specs

    def _move_state(self, old: Tensor, new: Tensor) -> None:
        super()._move_state(old, new)
        overrides = self.optimizer.mng.pid2config
        if id(old) in overrides:
            overrides[id(new)] = overrides.pop(id(old))

    def run(self, members: Sequence[Member]) -> None:
        if not self.optimizer.initialized:
            self.optimizer.check_overrides()
            self.optimizer.initialized = True
        super().run(members)

    def _moments(self) -> list[str] | None:
        for count in (1, 2):
            base = f"Optimizer{count}State"
            if inherits(type(self.optimizer), "bitsandbytes", base, "init_state", "update_step"):
                return list(self.scale_keys)[:count]
        return None

    def _state(self, member: Member) -> dict[str, Any]:
        state, tables = self.state_of(member, step=0), self.optimizer.name2qmap
        for scale_key, (key, name) in self._TABLES.items():
            if scale_key in state and key not in state:
                if name not in tables:
                    self.optimizer.fill_qmap()
                state[key] = tables[name] = tables[name].to(member.master.device)
        if self.optimizer.is_paged:
            self._page(member, state)
        return state

    def _page(self, member: Member, state: dict[str, Any]) -> None:
        """Keep this rank's moments in managed memory, which the driver evicts from a full GPU."""
        pages = self._pages
        for key in self.scale_keys.keys() & state.keys():
            local, place = _torch.local_tensor(state[key]), (id(member.parameter), key)
            if place not in pages:
                buffer = self.optimizer.get_state_buffer(local, local.dtype)
                pages[place] = buffer if getattr(buffer, "is_paged", False) else None
            if (page := pages[place]) is not None and page.data_ptr() != local.data_ptr():
                moved = _torch.on_device(page, local.device).copy_(local)
                is_whole = local is state[key]
                state[key] = moved if is_whole else _torch.dtensor_like(state[key], moved)

    def _run_library(self, member: Member, master: Tensor, state: dict[str, Any]) -> None:
        own = {key: self._pages.get((id(member.parameter), key)) for key in self.scale_keys}
        if paged := {key: page for key, page in own.items() if page is not None}:
            twin_of(self.optimizer, state={master: paged}).prefetch_state(master)
        twin = twin_of(self.optimizer, state={master: state})
        twin.update_step(member.group, master, member.number, member.position)


class TorchAOUpdate(_EightBitUpdate):
    """The step of torchao's `AdamW8bit` and `Adam8bit`.

    Their tensor class cannot hold a part of a block. So the state has the codes under the moment's
    key, and the scales under a key of their own.
    """

    scale_keys: ClassVar = {k: f"{k}_scale" for k in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")}
    # torchao leaves the state of smaller parameters in their dtype.
    _FEWEST_ELEMENTS = 4096

    @functools.cached_property
    def block_size(self) -> int:  # type: ignore[override]
        return int(self.optimizer.block_size)

    def new_keys(self, member: Member) -> Collection[str]:
        keys = list(self.scale_keys)[: 3 if member.group["amsgrad"] else 2]
        numel = member.spec.numel
        if numel >= self._FEWEST_ELEMENTS and numel % self.block_size == 0:
            return [*keys, *(self.scale_keys[key] for key in keys)]
        return keys

    def plain_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        plain = dict(state)
        for key, scale_key in self.scale_keys.items():
            if type(state.get(key)).__name__ == "OptimState8bit":
                plain[key], plain[scale_key] = state[key].codes, state[key].scale
        return plain

    def own_state(self, state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
        own = dict(state)
        for key, scale_key in self.scale_keys.items():
            if scale_key in own:
                signed = key == "exp_avg"
                kind, table = _torchao_format(signed, own[key].device)
                own[key] = kind(own[key], own.pop(scale_key), table, signed, dtype=parameter.dtype)
        return own

    def _run_library(self, member: Member, master: Tensor, state: dict[str, Any]) -> None:
        groups, own = [{**member.group, "params": [master]}], self.own_state(state, master)
        twin = twin_of(self.optimizer, param_groups=groups, state={master: own})
        # The hooks run once, around the user's step.
        inspect.unwrap(type(twin).step)(twin)


@functools.cache
def _torchao_format(signed: bool, device: torch.device) -> tuple[Any, Tensor]:
    """Return torchao's class for 8-bit state, and its table of the codes' values."""
    from torchao.optim.subclass_8bit import OptimState8bit

    return OptimState8bit, OptimState8bit.zeros([1], signed, 1, device).qmap
