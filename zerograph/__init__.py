"""ZeRO sharded training as compiler passes on torch.compile and FX."""

from zerograph.accumulation.groups import accumulate
from zerograph.analysis.explanation import Explanation
from zerograph.api import (
    barrier,
    coalesce_grad_reduction,
    explain,
    invalidate,
    join,
    metrics,
    offload_states,
    reload_states,
    should_stop,
)
from zerograph.checkpoint.api import load, save
from zerograph.checkpoint.export import export
from zerograph.config import Config
from zerograph.errors import (
    CheckpointError,
    ConfigError,
    LossScaleError,
    MemoryLimitError,
    OffloadError,
    RankMismatchError,
    ScheduleError,
    SkippedStepsError,
    StaleScheduleError,
    ToolchainError,
    UnsupportedError,
    ZerographError,
)
from zerograph.hf.adapter import HuggingFaceAdapter
from zerograph.hf.named_parameters import named_full_parameters
from zerograph.init.compile import Init, compile
from zerograph.moe.layer import MoE
from zerograph.optim.optimizer import Optimizer
from zerograph.unshard.gathered_parameters import GatheredParameters
from zerograph.unshard.state_dict import full_state_dict
from zerograph.unshard.unwrap import unwrap_model_for_generation

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Config",
    "ConfigError",
    "Explanation",
    "GatheredParameters",
    "Init",
    "LossScaleError",
    "MemoryLimitError",
    "MoE",
    "OffloadError",
    "Optimizer",
    "RankMismatchError",
    "ScheduleError",
    "SkippedStepsError",
    "StaleScheduleError",
    "ToolchainError",
    "UnsupportedError",
    "ZerographError",
    "accumulate",
    "barrier",
    "coalesce_grad_reduction",
    "compile",
    "explain",
    "export",
    "full_state_dict",
    "invalidate",
    "join",
    "load",
    "metrics",
    "named_full_parameters",
    "offload_states",
    "reload_states",
    "save",
    "should_stop",
    "unwrap_model_for_generation",
]

HuggingFaceAdapter.register()
