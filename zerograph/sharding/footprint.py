"""What a model's optimizers keep and send, as the cost model needs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from zerograph.sharding.layout import ParamSpec
from zerograph.sharding.mesh import MeshDim


@dataclass(frozen=True)
class OptimizerFootprint:
    """The size of the optimizers' state, and the traffic of their steps.

    Attributes:
        moments: How many tensors of a master's size an elementwise optimizer keeps.
        tensors: The state of the parameters that Muon, Adafactor or an 8-bit optimizer updates, by
            their indices. Each tensor's dtype is its spec's `master_dtype`.
        sent: The bytes that rank 0 sends in a step, by the parameter and the ranks they go to.
        has_counted: Whether `moments` is from a step, and no longer a guess.
    """

    moments: int = 2
    tensors: Mapping[int, tuple[ParamSpec, ...]] = field(default_factory=dict, hash=False)
    sent: Mapping[int, tuple[MeshDim, int]] = field(default_factory=dict, hash=False)
    has_counted: bool = field(default=False, compare=False)


ADAMW = OptimizerFootprint()
