"""A save that goes on beside training. Its ranks agree through the group's store."""

import contextlib
import json
import shutil
import threading
import time
import warnings
from pathlib import Path

import torch.distributed as dist

from zerograph.checkpoint import writing
from zerograph.errors import CheckpointError


class BackgroundSave:
    """What `zerograph.save(..., background=True)` returns. The process lives until it has ended."""

    def __init__(
        self, folder: Path, part: writing.Part, keep: int, group: dist.ProcessGroup, timeout: float
    ) -> None:
        self._folder, self._timeout = folder, timeout
        self._rank, self._ranks = group.rank(), dist.get_process_group_ranks(group)
        self._store = dist.PrefixStore(f"zerograph/{folder.name}", group.get_group_store())
        self._outcome: str | None = None  # empty on success
        self._is_reported = False
        self._thread = threading.Thread(
            target=self._run, args=([part], keep), name="zerograph save"
        )
        self._thread.start()

    def done(self) -> bool:
        """Whether the save has ended on all ranks, with or without an error."""
        if self._outcome is None and not self._thread.is_alive():
            self._outcome = self._read("outcome")
        return self._outcome is not None

    def wait(self) -> None:
        """Return once the checkpoint is on the disk, or raise. Any rank may call this alone."""
        self._thread.join()
        # The first rank may spend a timeout on the others.
        deadline = time.monotonic() + 2 * self._timeout
        while not self.done():
            if time.monotonic() > deadline:
                self._outcome = f"rank {self._ranks[0]} has not finished it in time."
            time.sleep(0.01)
        self._is_reported = True
        if self._outcome:
            raise CheckpointError(self._failure(self._outcome))

    def flush(self) -> None:
        """Wait for the save, unless `wait` has already reported its outcome."""
        if not self._is_reported:
            self.wait()

    def _run(self, parts: list[writing.Part], keep: int) -> None:
        try:
            report = {"seals": writing.write_part(self._folder, parts.pop())}
        except Exception as error:
            report = {"error": f"On rank {self._ranks[self._rank]}: {error}"}  # type: ignore[dict-item]
        with contextlib.suppress(RuntimeError):
            self._store.set(f"rank/{self._rank}", json.dumps(report))
        if self._rank:
            return
        outcome = ""
        try:
            self._finish(keep)
        except Exception as error:
            outcome = str(error)
            shutil.rmtree(self._folder, ignore_errors=True)
            warnings.warn(self._failure(outcome), stacklevel=1)
        self._outcome = outcome
        with contextlib.suppress(RuntimeError):
            self._store.set("outcome", json.dumps(outcome))
            # This process may host the store, and the others are about to read from it.
            time.sleep(0.05 * (len(self._ranks) > 1))

    def _finish(self, keep: int) -> None:
        deadline, reports = time.monotonic() + self._timeout, []
        for position, rank in enumerate(self._ranks):
            while not self._store.check([f"rank/{position}"]):
                if time.monotonic() > deadline:
                    raise CheckpointError(
                        f"After {self._timeout:g} s, rank {rank} had not written."
                    )
                time.sleep(0.01)
            reports.append(json.loads(self._store.get(f"rank/{position}")))
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(f"rank/{position}")
        for report in reports:
            if "error" in report:
                raise CheckpointError(report["error"])
        writing.finish(self._folder, [report["seals"] for report in reports], keep)

    def _read(self, key: str) -> str | None:
        try:
            return json.loads(self._store.get(key)) if self._store.check([key]) else None
        except RuntimeError:
            return f"rank {self._ranks[0]} has exited without telling how it ended. See its log."

    def _failure(self, cause: str) -> str:
        return f"A save to {self._folder.parent} in the background failed. {cause}"
