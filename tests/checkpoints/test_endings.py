"""A job that ends badly ends soon, names the cause, and has an exit status that says so."""

import json
import signal

import pytest

from tests.checkpoints.endings import TIMEOUT
from tests.launching import python
from zerograph.checkpoint import reading

KILLED = -signal.SIGKILL
# Each rank's exit status, words in the log of each that lives, and what the path then loads.
ENDINGS = {
    "failed_save": ([1, 1, 1], ["On rank 1: OSError: The disk is full", "handler has run"], "old"),
    "failed_save_in_a_worker": ([1, 1, 1], ["The disk is full"], "old"),
    "failed_save_that_is_caught": ([0, 0, 0], [], "old"),
    "sound_save": ([0, 0, 0], [], "new"),
    "death_in_a_save": ([1, 1, KILLED], ["rank 2 has exited or died"], "old"),
    "death_in_a_forward": ([1, 1, KILLED], ["rank 2 has exited or died"], None),
}


@pytest.mark.processes
def test_each_ending(tmp_path):
    lines = python("-m", "tests.checkpoints.endings", tmp_path, *ENDINGS, CUDA_VISIBLE_DEVICES="")
    for ending, line in zip(ENDINGS, lines.splitlines(), strict=True):
        (statuses, seconds), (expected, words, loads) = json.loads(line), ENDINGS[ending]
        logs = [(tmp_path / ending / f"{rank}.log").read_text() for rank in range(3)]
        assert statuses == expected and seconds < TIMEOUT / 2, (ending, logs)
        for log, status in zip(logs, statuses, strict=True):
            assert status == KILLED or all(word in log for word in words), (ending, log)
        if loads is not None:
            assert reading.open_alone(tmp_path / ending / "job").extra(0) == loads
