"""Decides when ZenFlow selects columns, and when the host's updates start and are applied."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerograph.errors import ConfigError
from zerograph.offload.copy_engine import DeviceToHostQueue, WaitFunction
from zerograph.optim import adam
from zerograph.optim.offloaded_update import OffloadedUpdate, changing, offloaded
from zerograph.optim.update import Step, Update
from zerograph.optim.zenflow_columns import Columns
from zerograph.state import ZeroState

_STEPS_WITHOUT_AN_EPOCH = 100


def require_adam(optimizer: Optimizer) -> None:
    if not adam.is_plain_adam(optimizer):
        raise ConfigError(
            "'zenflow' needs torch's Adam or AdamW, without amsgrad or maximize, and the optimizer "
            f"is another {type(optimizer).__name__}. Change it, or remove 'zenflow'."
        )


@dataclass
class _Clock:
    """ZenFlow's counters. Skipped steps do not count."""

    steps: int = 0
    selections: int = 0
    since_selection: int = 0
    since_update: int = 0


class ZenFlowUpdate(OffloadedUpdate):
    """Updates one model's matrices in one optimizer. Other parameters get ordinary updates."""

    def __init__(self, inner: Update, zero_state: ZeroState) -> None:
        require_adam(inner.optimizer)
        super().__init__(inner)
        self._zero_state, self._config = zero_state, zero_state.config
        self._clock = _Clock()
        self._matrices: dict[int, Columns] = {}
        self._to_host_queue = DeviceToHostQueue(zero_state.copy_engine)
        self._update: WaitFunction = lambda: None
        zero_state.add_update_with_state(self)

    def _before_streaming(self, step: Step) -> None:
        """Update the matrices, except during the warm-up. All ranks call this together."""
        clock, config, divisor = self._clock, self._config, step.divisor
        clock.steps += 1
        if clock.steps <= config.full_warm_up_rounds:
            return
        groups = self._groups()
        if not clock.selections or clock.since_selection >= self._period(step.steps_per_epoch):
            with changing(self._zero_state):
                self._boundary(groups, overlap=False)
                self.fold()
            clock.selections, clock.since_selection = clock.selections + 1, 0
        present = [matrix for matrix in groups if matrix.parameter.grad is not None]
        # A matrix that has no gradient at a selection catches up when it gets one.
        unpicked = [m for m in present if m.state.get("selection") != clock.selections]
        sizes = self._sizes(present if config.update_interval == "auto" else unpicked)
        for matrix in unpicked:
            matrix.select(sizes[matrix], clock.selections)
        clock.since_selection += 1
        clock.since_update += 1
        if config.update_interval == "auto":
            is_due = self._vote({matrix: own / divisor for matrix, own in sizes.items()})
        else:
            is_due = clock.since_update >= config.update_interval

        with changing(self._zero_state):
            self._to_host_queue.wait()
            # The next backward needs the room of the last matrices' gradients first.
            for matrix in reversed(present):
                self._to_host_queue.send([matrix.step(adam.settings_of(groups[matrix]), divisor)])
            if is_due:
                self._boundary(groups, overlap=config.overlap_step)

    def fold(self) -> None:
        """Write the picked columns' moments into the optimizer's state. Pending updates stay."""
        self._to_host_queue.wait()
        self._update()
        for matrix in self._matrices.values():
            matrix.fold()

    def counters(self) -> dict[str, Any]:
        return {"zenflow": asdict(self._clock)}

    def load_counters(self, state_dict: Mapping[str, Any]) -> None:
        self._clock, self._matrices = _Clock(**state_dict.get("zenflow") or {}), {}
        self._to_host_queue.hand_over()
        self._update = lambda: None

    def _groups(self) -> dict[Columns, dict[str, Any]]:
        groups = {}
        for param, group in offloaded(self.optimizer, self._zero_state):
            state = self.optimizer.state.get(self._zero_state.params[param])
            if state and self._zero_state.layout.specs[param].placement.state != "device":
                if param not in self._matrices or self._matrices[param].state is not state:
                    self._matrices[param] = Columns(self._zero_state, param, state)
                groups[self._matrices[param]] = group
        return groups

    def _period(self, steps_per_epoch: int | None) -> int:
        config = self._config
        epoch = config.steps_per_epoch or steps_per_epoch or _STEPS_WITHOUT_AN_EPOCH
        if config.select_interval == "auto":
            return epoch
        return config.select_interval * (epoch if config.select_strategy == "epoch" else 1)

    def _sizes(self, matrices: Sequence[Columns]) -> dict[Columns, Tensor]:
        """Return each column's sum of absolute gradients over all ranks, on the host."""
        by_mesh_dim = defaultdict(list)
        for matrix in matrices:
            by_mesh_dim[matrix.spec.sharding.shard_group].append(matrix)
        sizes: dict[Columns, Tensor] = {}
        for mesh_dim, own in by_mesh_dim.items():
            parts = [matrix.sizes() for matrix in own]
            whole = torch.cat(parts)
            self._zero_state.communicator.add_up("the columns' gradients", whole, mesh_dim)
            sizes.update(zip(own, whole.cpu().split(list(map(len, parts))), strict=True))
        return sizes

    def _vote(self, sizes: dict[Columns, Tensor]) -> bool:
        due = everyone = 0
        for matrix, own in sizes.items():
            # An expert is on fewer ranks, and counts as much as another matrix.
            votes = matrix.spec.sharding.expert_group.size
            due, everyone = due + votes * matrix.is_due(own), everyone + votes
        if self._zero_state.splits_experts:
            counts = self._zero_state.coordinator.all_gather_object((due, everyone))
            due, everyone = map(sum, zip(*counts, strict=True))
        return due >= self._config.auto_ratio * everyone

    def _boundary(self, groups: dict[Columns, dict[str, Any]], *, overlap: bool) -> None:
        """Install the previous update, and start the next."""
        self._install(groups)
        self._clock.since_update = 0
        waiting = (matrix for matrix in groups if "postponed" in matrix.state)
        works = [matrix.catch_up(adam.settings_of(groups[matrix])) for matrix in waiting]
        arrivals = self._to_host_queue.hand_over()

        def update() -> None:
            for job in arrivals:
                job()
            while works:
                works.pop()()

        self._update = self._zero_state.copy_engine.background.start(update)
        if not overlap:
            self._install(groups)

    def _install(self, groups: dict[Columns, dict[str, Any]]) -> None:
        self._update()
        for matrix in groups:
            if "pending" in matrix.state:
                matrix.install()
