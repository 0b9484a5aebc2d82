"""`deepspeed.zero`, which is `deepspeed.runtime.zero`."""

from zerograph.deepspeed.runtime.zero import *  # noqa: F403
