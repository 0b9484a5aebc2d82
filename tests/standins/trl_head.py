"""TRL's head as on a GPU, where it picks the counted tokens by a mask, without Triton's tiles."""

import trl.kernels.chunked_logprob
import trl.trainer.utils


def use():
    trl.trainer.utils._use_triton = lambda device: True
    trl.kernels.chunked_logprob._use_triton = lambda device: False
