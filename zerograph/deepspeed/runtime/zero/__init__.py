"""`deepspeed.runtime.zero`."""
# ruff: noqa: F401

from zerograph import unwrap_model_for_generation
from zerograph.deepspeed.runtime.zero import offload_config, partition_parameters
from zerograph.deepspeed.runtime.zero.partition_parameters import (
    GatheredParameters,
    Init,
    ZeroParamStatus,
    register_external_parameter,
)
