"""Keeps a block of transformers one graph under flash attention.

In every layer, transformers reads the mask or the positions on the host, to find the rows' bounds.
That breaks the graph. Here the bounds are found once in a forward, before the first block, and ride
on the block's argument. Dynamo then traces `_attention` in place of transformers' function, and
gives that the bounds as a padding-free batch would. Code that is not captured stays as it is.
"""

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zerograph import _torch
from zerograph.passes.split_sequence import all_heads, own_heads
from zerograph.passes.token_ops import attended
from zerograph.tokens.batch import positional_names

_LIBRARY = "transformers.modeling_flash_attention_utils"
_INTEGRATION = "transformers.integrations.flash_attention"
_ROWS = "_zerograph_rows"
_GIVEN_BOUNDS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


class _Rows(NamedTuple):
    """Where the sequences of a batch lie, as flash attention's kernel for ragged rows wants it.

    Attributes:
        bounds: The cumulative lengths. They are `None` for a row that holds one sequence.
        longest: An empty tensor of the longest sequence's length, since a size can be dynamic.
        tokens: The flat positions that a mask keeps.
    """

    bounds: Tensor | None = None
    longest: Tensor | None = None
    tokens: Tensor | None = None


# Among how many ranks the running block divides its heads. Dynamo guards on it.
_split = types.SimpleNamespace(ranks=1)


@contextlib.contextmanager
def heads_divided_by(ranks: int) -> Iterator[None]:
    """Wrap the call of a block whose graph will be split among so many ranks."""
    _split.ranks = ranks
    try:
        yield
    finally:
        _split.ranks = 1


def uses_flash_attention(model: nn.Module) -> bool:
    """Whether the model, or a module in it, has a config of transformers that asks for it."""
    return any(map(_asks_for_flash_attention, _configs_in(model)))


def _configs_in(module: nn.Module) -> list[Any]:
    configs = (vars(member).get("config") for member in module.modules())
    return list({id(config): config for config in configs if config is not None}.values())


def _asks_for_flash_attention(config: Any) -> bool:
    return "flash" in str(getattr(config, "_attn_implementation", ""))


class RowFinder:
    """Finds the rows of one model's masks and positions, once in each forward."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()
        self._configs = WeakIdKeyDictionary()

    def forget(self) -> None:
        """Start a forward, for which a script may have refilled its tensors."""
        self._known.clear()

    def prepare(self, block: nn.Module, kind: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return the arguments of a block of this class, with the rows on those that give them."""
        if _LIBRARY not in sys.modules or not self._uses_flash_attention(block):
            return args, kwargs
        _substitute_in_graphs()
        names = positional_names(kind.forward)
        # Only a batch of one row can be packed.
        hidden = next((v for v in (*args, *kwargs.values()) if isinstance(v, Tensor)), None)
        with_rows = functools.partial(
            self._with_rows, hidden is not None and hidden.shape[:1] == (1,)
        )
        named = [*map(with_rows, names, args)]
        return (*named, *args[len(named) :]), {n: with_rows(n, v) for n, v in kwargs.items()}

    def _uses_flash_attention(self, block: nn.Module) -> bool:
        if block not in self._configs:
            self._configs[block] = _configs_in(block)
        return any(map(_asks_for_flash_attention, self._configs[block]))

    def _with_rows(self, is_one_row: bool, name: str, value: Any) -> Any:
        if type(value) is not Tensor or value.is_floating_point() or hasattr(value, _ROWS):
            return value
        find: Callable[[Tensor], _Rows]
        if "mask" in name and value.dim() == 2:
            find = _rows_of_mask
        elif name == "position_ids" and value.dim() == 2 and is_one_row:
            find = _rows_of_positions
        elif name.startswith(("max_length_", "max_seqlen")) and value.numel() == 1:
            find = _rows_of_longest
        else:
            return value
        version = value.is_inference() or _torch.version(value)
        if self._known.get(value, (None,))[0] != version:
            with _torch.outside_selective_checkpoint():
                alias, rows = value.detach(), find(value)
            for tensor in (rows.longest, rows.tokens, rows.bounds if rows.tokens is None else None):
                if tensor is not None:
                    _torch.prefer_dynamic(tensor, 0)
            setattr(alias, _ROWS, rows)
            self._known[value] = version, alias
        return self._known[value][1]


def _rows_of_mask(mask: Tensor) -> _Rows:
    lengths = mask.sum(dim=-1, dtype=torch.int32)
    longest, total = torch.stack([lengths.max(), lengths.sum(dtype=torch.int32)]).tolist()
    # With the count at hand, this does not wait for the GPU a second time.
    tokens = mask.flatten().logical_not().argsort(stable=True)[:total].clone()
    bounds = F.pad(lengths.cumsum(dim=0, dtype=torch.int32), (1, 0))
    return _Rows(bounds, torch.empty(longest, 0), tokens)


def _rows_of_positions(positions: Tensor) -> _Rows:
    library, on_host = sys.modules[_LIBRARY], positions.cpu()
    if not library._is_packed_sequence(on_host, 1):
        return _Rows()
    (bounds, _), (longest, _) = library.prepare_fa_kwargs_from_position_ids(on_host)
    return _Rows(bounds.to(positions.device, non_blocking=True), torch.empty(int(longest), 0))


def _rows_of_longest(longest: Tensor) -> _Rows:
    return _Rows(longest=torch.empty(int(longest), 0))


@functools.cache
def _substitute_in_graphs() -> None:
    """Make Dynamo trace our versions wherever it meets these two of transformers' functions."""
    torch.compiler.allow_in_graph([attended, own_heads, all_heads])
    of_module = importlib.import_module(_INTEGRATION).flash_attention_forward
    of_tensors = sys.modules[_LIBRARY]._flash_attention_forward
    plain_of_module, plain = _copy_of(of_module), _copy_of(of_tensors)

    @torch.compiler.substitute_in_graph(of_module, skip_signature_check=True)
    def without_index(module: nn.Module, *args: Any, **options: Any) -> Any:
        return plain_of_module(_WithoutIndex(module), *args, **options)

    @torch.compiler.substitute_in_graph(of_tensors, skip_signature_check=True)
    def with_bounds(*args: Any, **options: Any) -> Any:
        if len(args) == 5:
            options["query_length"], args = args[-1], args[:-1]
        return _attention(plain, *args, **options) if len(args) == 4 else plain(*args, **options)


def _copy_of(function: Any) -> Any:
    """Return the function as another object, which Dynamo does not substitute."""
    parts = function.__code__, function.__globals__, None, function.__defaults__
    return types.FunctionType(*parts, function.__closure__)


class _WithoutIndex:
    """An attention module without its `layer_idx`, which no kernel takes and Dynamo guards on."""

    layer_idx = None

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _attention(
    plain: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    """Call transformers' function with the rows' bounds, where they have been found."""
    # transformers logs this cast, which would break the graph.
    if (dtype := options.pop("target_dtype", None)) is not None and query.dtype == torch.float32:
        query, key, value = (states.to(dtype) for states in (query, key, value))
    for name in ("max_length_q", "max_length_k"):
        if hasattr(options.get(name), _ROWS):
            options[name] = len(getattr(options[name], _ROWS).longest)
    if options.get("block_table") is not None:
        return plain(query, key, value, mask, **options)
    states, ranks = (query, key, value), _split.ranks
    # The options that hold a number for each head would have to be divided too.
    by_head = any(options.get(name) is not None for name in ("s_aux", "alibi_slopes"))
    if ranks > 1 and not (by_head or query.shape[2] % ranks) and query.shape[1] == key.shape[1]:
        query, key, value = own_heads(*states, ranks)
        result = all_heads(_kernel(plain, query, key, value, mask, dict(options)), ranks)
    else:
        result = _kernel(plain, *states, mask, dict(options))
    if not isinstance(result, Tensor):
        return result
    # Bounds that the script gives may run across rows, so any token may then reach any other.
    if all(options.get(name) is not None for name in _GIVEN_BOUNDS):
        return attended(result, *states, None, False, 0.0)
    return attended(
        result, *states, mask, bool(options.get("is_causal")), options.get("dropout", 0.0)
    )


def _kernel(
    plain: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Any
) -> Any:
    if hasattr(mask, _ROWS) and key.shape[1] == mask.shape[1]:  # type: ignore[union-attr]
        is_self_attention = query.shape[1] == key.shape[1]
        if is_self_attention or query.shape[1] == 1 or not options["is_causal"]:
            rows = getattr(mask, _ROWS)
            return _unpadded(plain, query, key, value, rows, is_self_attention, options)
    positions = options.get("position_ids")
    has_bounds = all(options.get(name) is not None for name in _GIVEN_BOUNDS)
    if len(query) > 1:
        # Several rows cannot be packed, and a look at the positions would guard on their size.
        options["position_ids"] = None
    elif mask is None and not has_bounds and hasattr(positions, _ROWS):
        rows, options["position_ids"] = getattr(positions, _ROWS), None
        if rows.bounds is not None:
            options.update(_as_options(rows, rows))
    return plain(query, key, value, mask, **options)


def _unpadded(
    plain: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rows: _Rows,
    is_self_attention: bool,
    options: dict[str, Any],
) -> Tensor:
    """Attend to the keys that a mask keeps. The result is zero at a query that it leaves out."""
    batch, length = query.shape[:2]
    key, value = (states.flatten(0, 1)[rows.tokens] for states in (key, value))
    query, of_queries = query.flatten(0, 1), rows
    if is_self_attention:
        query = query[rows.tokens]
    else:
        bounds = torch.arange(batch + 1, dtype=torch.int32, device=query.device) * length
        of_queries = _Rows(bounds, torch.empty(length, 0))
    options = {**options, **_as_options(of_queries, rows)}
    result: Tensor = plain(query[None], key[None], value[None], None, **options)[0]
    if is_self_attention:
        padded = result.new_zeros(batch * length, *result.shape[1:])
        result = padded.index_put((rows.tokens,), result)  # type: ignore[arg-type]
    return result.reshape(batch, length, *result.shape[1:])


def _as_options(queries: Any, keys: Any) -> dict[str, Any]:
    values = queries.bounds, keys.bounds, queries.longest.shape[0], keys.longest.shape[0]
    return dict(zip(_GIVEN_BOUNDS, values, strict=True))
