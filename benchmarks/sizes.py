"""The benchmark's model in other sizes."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.workloads import model_config


def enlarged(model_name: str | None, times: int) -> Any:
    """The config of a model that is larger in its depth and in its vocabulary."""
    shape = model_config(model_name)
    shape.vocab_size *= times
    shape.num_hidden_layers *= times
    if kinds := vars(shape).get("layer_types"):
        shape.layer_types = list(kinds) * times
    return shape


@contextlib.contextmanager
def as_folder(shape: Any) -> Iterator[str]:
    """A name for the config, which a `Runner` takes."""
    with tempfile.TemporaryDirectory() as folder:
        shape.save_pretrained(folder)
        yield folder
