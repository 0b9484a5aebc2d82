"""`engine.monitor`, which writes scalars for the keys `csv_monitor`, `tensorboard` and `wandb`."""

import contextlib
import csv
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from zerograph.deepspeed.comm import get_rank

Event = tuple[str, Any, int]  # a tag, a value, and the number of samples so far


def _folder(output_path: str = "", job_name: str = "DeepSpeedJobName") -> Path:
    (folder := Path(output_path, job_name).expanduser()).mkdir(parents=True, exist_ok=True)
    return folder


def _csv_writer(**settings: str) -> Callable[[list[Event]], None]:
    folder = _folder(**settings)

    def write(events: list[Event]) -> None:
        for tag, value, step in events:
            path = folder / f"{tag.replace('/', '_').replace(' ', '_')}.csv"
            with path.open("a", newline="") as file:
                # A resumed job goes on under the header that the file has.
                header = [] if file.tell() else [("step", tag.rpartition("/")[2])]
                csv.writer(file).writerows([*header, (step, value)])

    return write


def _tensorboard_writer(**settings: str) -> Callable[[list[Event]], None]:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(_folder(**settings)))

    def write(events: list[Event]) -> None:
        for event in events:
            writer.add_scalar(*event)
        writer.flush()

    return write


def _wandb_writer(
    project: str = "deepspeed", group: str | None = None, team: str | None = None
) -> Callable[[list[Event]], None]:
    import wandb

    run = wandb.init(project=project, group=group, entity=team)

    def write(events: list[Event]) -> None:
        for tag, value, step in events:
            run.log({tag: value}, step=step)

    return write


_WRITERS: dict[str, Callable[..., Callable[[list[Event]], None]]] = {
    "csv_monitor": _csv_writer,
    "tensorboard": _tensorboard_writer,
    "wandb": _wandb_writer,
}


class Monitor:
    """Writes on the first rank. A writer's failure is a warning, or it would end all ranks' job."""

    def __init__(self, logs: Mapping[str, Any]) -> None:
        self.enabled = not _WRITERS.keys().isdisjoint(logs)
        self._writers = {}
        for key, open_writer in _WRITERS.items():
            if key in logs and get_rank() == 0:
                with failing_softly(key):
                    self._writers[key] = open_writer(**logs[key])

    @property
    def is_writing(self) -> bool:
        """Whether this rank has a writer."""
        return bool(self._writers)

    def write_events(self, event_list: Iterable[Event]) -> None:
        events = list(event_list)
        for key, write in self._writers.items():
            with failing_softly(key):
                write(events)


@contextlib.contextmanager
def failing_softly(key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        remedy = f" Run: pip install {key}" if isinstance(error, ImportError) else ""
        warnings.warn(f"The log of '{key}' is not written: {error}.{remedy}", stacklevel=1)
