"""Describes the files and the tensor names of a model's export."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from zerograph.capture.adapter import Adapter
from zerograph.errors import UnsupportedError
from zerograph.quantized.modules import named_codecs

Geometry = tuple[Sequence[int], Sequence[int], int]  # a view's shape, strides and offset
Piece = tuple[str, Geometry | None]  # a tensor in the files, as all of the model's or a view of it


class Description(NamedTuple):
    """An export's files and names as plain data, so that a checkpoint can store them."""

    stem: str  # of the files of tensors
    files: dict[str, str]  # the others, with their text
    only: dict[str, str] | None  # the names to write, each with what it is to be called
    left_out: list[str]
    # The tensors that a library stores otherwise, with the name and the place of each piece.
    converted: dict[str, list[Piece]] | None = None

    def pieces(self, state_names: Iterable[str]) -> dict[str, list[Piece]]:
        """Map the state dict's names that are exported to what the files have of each."""
        if self.only is not None:
            return {name: [(new, None)] for name, new in self.only.items()}
        left_out, converted = set(self.left_out), self.converted or {}
        return {n: converted.get(n, [(n, None)]) for n in state_names if n not in left_out}


def cut(whole: Tensor, geometry: Geometry | None) -> Tensor:
    """Return a piece of a tensor."""
    if geometry is None:
        return whole
    shape, strides, offset = geometry
    whole = whole.contiguous()
    return whole.as_strided(shape, strides, whole.storage_offset() + offset)


def needs_its_own_method(model: Any) -> bool:
    """Whether the model's library computes some of what it saves, so only its code can write it."""
    try:
        description = describe(model)
    except UnsupportedError:
        return hasattr(model, "save_pretrained")
    return description.converted is None and description.stem == "model" and bool(description.files)


def describe(model: nn.Module) -> Description:
    """Describe the model's export, in the files of its library if it has one."""
    description: Description | None = Adapter.registered.describe_export(model)
    if description is None and (quantized := next(named_codecs(model), None)):
        raise UnsupportedError(
            f"'{quantized[0]}' is quantized, and only its library knows the files for that. Call "
            "model.save_pretrained, or save zerograph.full_state_dict(model)."
        )
    return description or Description("model", {}, None, [])
