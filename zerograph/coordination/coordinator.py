"""The roll call. No collective of a model starts before all ranks have agreed on it."""

import contextlib
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from zerograph.coordination import desync, watchdog
from zerograph.coordination.control_channel import Line
from zerograph.coordination.habits import Habits
from zerograph.coordination.requests import Call, Errand, Phase, Stamp, decide, edited_early
from zerograph.errors import OffloadError, RankMismatchError, ZerographError


class Member(Protocol):
    """A model, as far as other ranks need it."""

    def serve(self, errand: Errand) -> None:
        """Take part in another rank's errand."""

    def describe(self, errand: Errand) -> str:
        """The errand in words that follow 'to'."""

    def stamp(self) -> Stamp:
        """What has happened to the shards since the ranks last met."""

    def drop_gradients(self) -> None:
        """Forget all gradients."""


class Roll:
    """One rank's side of the roll calls of a process group, for all models in it.

    Attributes:
        ranks: The group's members, by their global ranks.
        line: `None` where there are no other ranks.
        edits: Those in the stamp of the model that this rank is evaluating.
        served: How many errands this rank has done without needing them.
        withdrawn: How many of those it had announced itself.
        disagreed: Whether the latest roll call raised. It does so on all ranks.
    """

    def __init__(self, ranks: Sequence[int], line: Line | None) -> None:
        self.ranks = ranks
        self.line = line
        self.numbers = itertools.count()
        self.members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.phase: Phase | None = None
        self.doing = ""
        self.edits = 0
        self.served = self.withdrawn = 0
        self.habits = Habits()
        self.disagreed = False
        self._wishes: deque[Errand] = deque()
        self._agenda: deque[Errand] = deque()
        self._pinned: dict[int, Member] = {}

    @property
    def has_failed(self) -> bool:
        """Whether the other ranks are known to have got an error."""
        return self.disagreed or (self.line is not None and self.line.lookout.verdict is not None)

    def begin(self, phase: Phase, doing: str, timeout: float) -> None:
        """Note what this rank does from now on."""
        self.phase, self.doing, self.disagreed = phase, doing, False
        self.habits.end()
        if self.line is not None:
            self.line.lookout.latest, self.line.lookout.timeout = doing, timeout

    @contextlib.contextmanager
    def at(self, phase: Phase) -> Iterator[None]:
        """Be in another phase of the same activity for a while."""
        before, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = before

    def announce(self, errands: Iterable[Errand]) -> None:
        """Foretell the next errands, so that one roll call does for all.

        A wrong forecast costs time and changes no result. It is not made without other ranks.
        """
        if self.line is not None:
            errands = list(errands)
            if errands != list(itertools.islice(self._wishes, len(errands))):
                self.withdraw()
                self._wishes.extend(self.habits.extend(errands))

    def take(self, errand: Errand) -> Errand:
        """Serve the others until the errand's turn. Return it as merged with theirs, to do now."""
        if self.line is None:
            return errand
        if not self._wishes or self._wishes[0] != errand:
            self.announce([errand])
        self.habits.note(errand)
        while True:
            while self._agenda:
                first = self._agenda.popleft()
                if first.key == errand.key:
                    self._wishes.popleft()
                    return first
                self._serve(first)
            self._call()

    def withdraw(self) -> None:
        """Give up what was announced. What has been agreed on still happens, for the others."""
        own = {wish.key for wish in self._wishes}
        self._wishes.clear()
        while self._agenda:
            self.withdrawn += self._agenda[0].key in own
            self._serve(self._agenda.popleft())

    def meet(self, facts: Any = None, raised: str | None = None) -> None:
        """Serve the others until they have come as far as this rank."""
        released = self.line is None
        self.habits.end()
        try:
            while not released:
                self.withdraw()
                released = self._call(facts, raised)
        finally:
            self._pinned = {}

    def share(self, value: Any) -> list[Any]:
        """Every rank's value. All ranks must be known to be here."""
        return [value] if self.line is None else self.line.share(self.doing, value)

    def waiting(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Around a wait for a transfer."""
        if self.line is None:
            return contextlib.nullcontext()
        return self.line.waiting(f"{self.doing}, {what}")

    def _call(self, facts: Any = None, raised: str | None = None) -> bool:
        """Hold one roll call, and return whether it ends this rank's phase."""
        assert self.line is not None
        # The models must outlive the errands that this call may bring.
        self._pinned = dict(self.members)
        phase, wishes = self.phase or Phase.SETTLE, tuple(self._wishes)
        if wishes and phase == Phase.EVALUATION:
            facts = self.edits
        call = Call(phase, self.doing, wishes, facts, raised, tuple(self._pinned))
        what = call.doing
        if wishes:
            what += f", to {self._pinned[wishes[0].model].describe(wishes[0])}"
        calls = self.line.share(what, call)
        # Equal calls are one object, so agreement costs the same at any number of ranks.
        distinct = list({id(each): each for each in calls}.values())
        ruling = decide(distinct)
        self.disagreed = False
        if ruling is None:
            raise self._mismatch(calls)
        if ruling.phase == Phase.EVALUATION and any(each != call for each in distinct):
            self._refuse_mixing(ruling.agenda, calls)
        if ruling.phase != call.phase:
            for errand in ruling.agenda:
                self._serve(errand)
            return False
        self._agenda.extend(ruling.agenda)
        return not ruling.agenda

    def _serve(self, errand: Errand) -> None:
        self.served += 1
        self._pinned[errand.model].serve(errand)

    def _refuse_mixing(self, agenda: Sequence[Errand], calls: Sequence[Call]) -> None:
        """A rank that ends its evaluation early may edit its shards while others still read."""
        for model in sorted({errand.model for errand in agenda if errand.kind == "gather"}):
            early = edited_early(calls, self.share(self._pinned[model].stamp()))
            if any(early):
                self._break_off()
                raise RankMismatchError(desync.would_mix(self.ranks, calls, early))

    def _break_off(self) -> None:
        self.disagreed, self._pinned = True, {}
        self._wishes.clear()

    def _mismatch(self, calls: Sequence[Call]) -> RankMismatchError:
        self._break_off()
        places = self.share(watchdog.of(threading.main_thread()))
        dropped = any(call.phase.in_backward for call in calls)
        if dropped:
            for member in list(self.members.values()):
                member.drop_gradients()
        return RankMismatchError(desync.out_of_step(self.ranks, calls, places, dropped))


@contextlib.contextmanager
def failing_together(
    roll: Roll, consequence: str, kind: type[ZerographError] = OffloadError
) -> Iterator[None]:
    """Around work without collectives, which all ranks are known to begin."""
    error, report = None, None
    try:
        yield
    except Exception as raised:
        ours = isinstance(raised, ZerographError)
        error, report = raised, str(raised) if ours else f"{type(raised).__name__}: {raised}"
    for rank, first in zip(roll.ranks, roll.share(report), strict=True):
        if first is not None:
            raise kind(f"On rank {rank}: {first.rstrip('.')}. {consequence}") from error
