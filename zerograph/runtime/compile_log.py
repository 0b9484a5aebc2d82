"""Says through `logging` what is being compiled and why, since that can take minutes."""

import logging

from zerograph import _torch

logger = logging.getLogger("zerograph.compile")


class _Unconfigured(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to stderr until the program has a handler of its own, as `logging.lastResort` does."""

    def filter(self, record: logging.LogRecord) -> bool:
        package = logging.getLogger("zerograph")
        return [*logger.handlers, *package.handlers, *logging.root.handlers] == [self]


_handler = _Unconfigured()
_handler.setFormatter(logging.Formatter("zerograph: %(message)s"))
logger.addHandler(_handler)
if logging.getLogger("zerograph").level == logging.NOTSET:
    logging.getLogger("zerograph").setLevel(logging.INFO)


class CompileLog:
    """One model's messages. The first rank logs them as INFO, and the others as DEBUG."""

    def __init__(self, rank: int) -> None:
        self.traces = 0  # how many frames Dynamo has traced
        self._rank = rank
        self._logged: set[tuple[str, ...]] = set()

    def forward(self, name: str | None) -> None:
        """Count the trace that Dynamo is starting, and log it if it has a module's name."""
        self.traces += 1
        if name is None:
            return
        if cause := _torch.recompile_reason():
            self._log("Compiling the forward of %s again, since a guard failed: %s", name, cause)
        else:
            self._log("Compiling the forward of %s, which has no graph yet.", name)

    def backward(self, parameter: str) -> None:
        message = "Compiling the backward of the graph that reads '%s', for its first run."
        self._log(message, parameter)

    def variant(self, name: str) -> None:
        """Count and log the building of a graph's variant. `name` says which it is, and why."""
        self.traces += 1
        self._log("Compiling a graph again, %s.", name)

    def broken_block(self, label: str, cause: str) -> None:
        consequence = "it can only be checkpointed as a whole, and computes every token"
        self._log("%s is no single graph, so %s: %s", label, consequence, cause)

    def advice(self, message: str) -> None:
        self._log("%s", message)

    def plain_loop(self, cause: str) -> None:
        self._log_once("The micro-batches run one after the other, since %s.", cause)

    def new_order(self, direction: str, cause: str) -> None:
        """Log a second planning. After an `invalidate`, the same cause is not logged again."""
        message = "Planning the %s again in the order in which it ran: it %s."
        self._log_once(message, direction, cause)

    def _log_once(self, *message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            self._log(*message)

    def _log(self, message: str, *values: str) -> None:
        if self._rank == 0:
            logger.info(message, *values)
        else:
            logger.debug(f"Rank {self._rank}: {message}", *values)
