"""`zerograph run`, which runs a command in which `deepspeed` is `zerograph.deepspeed`.

The folder `site` has a module, package metadata and a command under DeepSpeed's name. It goes first
on `PYTHONPATH` and `PATH`, which all child processes inherit.
"""

import os
import signal
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from zerograph.errors import ConfigError

SITE = Path(__file__).parent / "site"
# By default, torchrun kills its ranks 30 s after passing SIGTERM on, and SIGUSR1 kills torchrun.
_WAIT_FOR_A_SAVE = {
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1800",
    "PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
}


def environment() -> dict[str, str]:
    """Return the variables that make `deepspeed` ours in a child process, and torchrun patient."""

    def joined(*folders: object) -> str:
        return os.pathsep.join(dict.fromkeys(str(folder) for folder in folders if folder))

    # The last folder has torchrun and accelerate, also where their environment is not activated.
    commands = SITE / "bin", *os.get_exec_path(), sysconfig.get_path("scripts")
    return {
        **{name: os.environ.get(name, value) for name, value in _WAIT_FOR_A_SAVE.items()},
        "PYTHONPATH": joined(SITE, *os.environ.get("PYTHONPATH", "").split(os.pathsep)),
        "PATH": joined(*commands),
        "ZEROGRAPH_PYTHON": sys.executable,
    }


def execute(command: Sequence[str]) -> NoReturn:
    """Replace this process with the command, which so gets its signals and gives its status."""
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise ConfigError("run needs a command, as in: zerograph run torchrun train.py")
    # Python ignores this signal, and a command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), {**os.environ, **environment()})
    except OSError as error:
        is_script = command[0].endswith(".py")
        launcher = " Put python, torchrun or deepspeed before a script." if is_script else ""
        raise ConfigError(f"Cannot run '{command[0]}': {error.strerror}.{launcher}") from None
