"""The commands and files of docs/migration.md, for the tests that run them."""

import re
import shlex

from tests.launching import ROOT, free_port, python

_PORTS = {
    "deepspeed": ["--master_port"],
    "launch": ["--main_process_ip=127.0.0.1", "--main_process_port"],
    "torchrun": ["--master-addr=127.0.0.1", "--master-port"],
}


def block(heading, language):
    """Return the text of a recipe's block of code."""
    page = (ROOT / "docs" / "migration.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]


def run(heading, *script, **options):
    """Run a recipe's command, with this in the place of train.py, on a port that is free."""
    words = []
    for word in shlex.split(block(heading, "sh")):
        port = [*_PORTS[word], free_port()] if word in _PORTS else []
        words += script if word == "train.py" else [word, *port]
    return python("-m", *words, **{"HF_HUB_OFFLINE": "1", **options})
