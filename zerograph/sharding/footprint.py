"""What a model's optimizers keep and send, as the cost model needs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from zerograph.sharding.layout import ParamSpec
from zerograph.sharding.mesh import MeshDim


@dataclass(frozen=True)
class OptimizerFootprint:
    """The size of the optimizers' state, and the traffic of their steps."""

    moments: int = 2  # how many tensors of a master's size an elementwise optimizer keeps
    # The state that Muon, Adafactor or an 8-bit optimizer keeps, each in its spec's `master_dtype`.
    tensors: Mapping[int, tuple[ParamSpec, ...]] = field(default_factory=dict, hash=False)
    # For each parameter, the ranks to which rank 0 sends in a step, and how many bytes.
    sent: Mapping[int, tuple[MeshDim, int]] = field(default_factory=dict, hash=False)
    has_counted: bool = field(default=False, compare=False)  # whether a step has shown `moments`


ADAMW = OptimizerFootprint()
