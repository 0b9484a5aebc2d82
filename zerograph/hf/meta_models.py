"""Builds the models of transformers and PEFT on the meta device, for the offline trace."""

import contextlib
import copy
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from zerograph import _torch
from zerograph.capture.regions import choose_roles, find_stacks
from zerograph.config import Config
from zerograph.errors import ConfigError
from zerograph.hf.distributed_config import take_over_layout
from zerograph.init import model_parallel

_EVEN_ROUTING = "zerograph_even_routing"


def _require(library: str, purpose: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError:
        raise ConfigError(f"{purpose} needs {library}. Install it.") from None


def build(source: str) -> Any:
    """Build the model of a name on the hub, or of a folder."""
    transformers = _require("transformers", f"Reading '{source}'")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own, which is never run unasked."
        raise ConfigError(
            f"Cannot read the model '{source}': {cause} Give a Hugging Face name, a folder with "
            "a config.json, or package.module:factory."
        ) from None
    config.use_cache = config.get_text_config().use_cache = False
    with torch.device("meta"):
        return _instantiate(transformers, config, source).train()


def example_inputs(model: Any, source: str, most: int) -> tuple[Callable[..., Any], int | None]:
    """Return a function from the batch size and any sequence length to `args` and `kwargs`.

    With it comes the longest sequence up to `most` that the model takes, or `None` for images.
    """
    config = model.config
    size = getattr(config, "image_size", None)
    sides = size if isinstance(size, list | tuple) else (size, size)
    image: tuple[Any, ...] = getattr(config, "num_channels", None), *sides
    if model.main_input_name == "pixel_values" and all(isinstance(n, int) for n in image):
        return lambda batch: ((torch.empty(batch, *image),), {}), None
    if model.main_input_name != "input_ids":
        raise ConfigError(
            f"'{source}' takes '{model.main_input_name}', for which there is no example. "
            "Give package.module:factory, which returns the model and its inputs."
        )
    longest = getattr(config, "max_position_embeddings", None) or most
    predicts_tokens = model.can_generate() or type(model).__name__.endswith("MaskedLM")

    def inputs(batch: Any, sequence: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = ["input_ids"] + ["labels"] * predicts_tokens
        names += ["decoder_input_ids"] * config.is_encoder_decoder
        return (), {n: torch.empty(batch, sequence, dtype=torch.long) for n in names}

    return inputs, min(longest, most)


def _instantiate(transformers: Any, config: Any, source: str) -> Any:
    """Build the class that the config names, or else the first kind of model of its type."""
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            # Like from_pretrained, this keeps the dtype that the config gives.
            return kind._from_config(config)  # type: ignore[attr-defined]
    tasks = ("Seq2SeqLM",) if config.is_encoder_decoder else ("MaskedLM", "CausalLM")
    for auto in (*(f"AutoModelFor{task}" for task in tasks), "AutoModel"):
        with contextlib.suppress(ValueError):
            return getattr(transformers, auto).from_config(config, trust_remote_code=False)
    raise ConfigError(f"transformers has no model for '{source}'. Give package.module:factory.")


def enable_checkpointing(model: nn.Module) -> None:
    # transformers 6 drops the second name.
    names = "activation_checkpointing_enable", "gradient_checkpointing_enable"
    enable = next((getattr(model, name) for name in names if hasattr(model, name)), None)
    if enable is None:
        raise ConfigError(
            "--gradient-checkpointing is for Hugging Face models. Use checkpoint in the model."
        )
    enable({"use_reentrant": False})


def with_adapters(model: nn.Module, rank: int) -> Any:
    """Add LoRA adapters of this rank to all linear layers."""
    peft = _require("peft", "--lora")
    config = peft.LoraConfig(r=rank, target_modules="all-linear")
    with torch.device("meta"):
        return peft.inject_adapter_in_model(config, model)


def quantize(model: nn.Module, always: bool) -> None:
    """Give the model 4-bit linear layers as transformers does, always or if its config asks."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    asked = settings if isinstance(settings, Mapping) and settings.get("load_in_4bit") else None
    if not (asked or always):
        return
    nested = asked is None or bool(asked.get("bnb_4bit_use_double_quant"))
    linear = _require("bitsandbytes", "A model in 4 bits").nn.Linear4bit
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer is not head and name:
            sizes, dtype = (layer.in_features, layer.out_features), layer.weight.dtype
            packed = linear(*sizes, layer.bias is not None, dtype, nested, "nf4", device="meta")
            model.set_submodule(name, packed)


@contextlib.contextmanager
def as_in_training(model: nn.Module, config: Config) -> Iterator[None]:
    """Prepare a model for the offline trace, which runs inside the block."""
    roles = choose_roles(model, config.capture_mode)
    with contextlib.ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, value))

        # Without its GPU kernel, linear attention is a loop that takes an hour to trace.
        for library in {sys.modules.get(type(module).__module__) for module in model.modules()}:
            replace(library, "torch_chunk_gated_delta_rule", _gated_delta_rule)
        if roles:
            # Code around the blocks runs eagerly, and finds that no sequences are packed. A trace
            # cannot look, and would give attention a dense mask.
            masking = sys.modules.get("transformers.masking_utils")
            replace(masking, "find_packed_sequence_indices", lambda positions: None)
        if config.memory_limit is not None and find_stacks(roles):
            # The plan takes the place of the model's checkpoints, and training builds no KV cache.
            for module in model.modules():
                replace(module, "gradient_checkpointing", False)
                replace(getattr(module, "config", None), "use_cache", False)
        yield


@contextlib.contextmanager
def in_slices(model: nn.Module, ranks: int) -> Iterator[None]:
    """Shorten the attention windows, so that a slice gets a mask where its sequence would."""
    configs = {id(m.config): m.config for m in model.modules() if hasattr(m, "config")}
    with contextlib.ExitStack() as stack:
        for config in configs.values() if ranks > 1 else ():
            for name in ("sliding_window", "attention_chunk_size"):
                if window := getattr(config, name, None):
                    stack.callback(setattr, config, name, window)
                    setattr(config, name, -(-window // ranks))
        yield


def _gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """Read all inputs, and return a tensor of the result's shape, as the kernel does."""
    weights = (query * key).mean((-2, -1), keepdim=True) * (g * beta)[..., None]
    return torch.tanh(value * weights.to(value.dtype)), None


@contextlib.contextmanager
def laid_out(model: Any, config: Config, tp: int, ep: int, is_adapted: bool) -> Iterator[None]:
    """Split the model by transformers' plans, as the first rank would, for the block's forward."""
    if tp == ep == 1:
        yield
        return
    for flag, size, plan in (("--tp", tp, "tp_plan"), ("--ep", ep, "ep_plan")):
        if size > 1 and (is_adapted or not getattr(model, plan, None)):
            raise ConfigError(
                f"{flag} needs a Hugging Face model with a '{plan}', and neither --lora nor "
                "--load-in-4bit."
            )
    from transformers.distributed import DistributedConfig, expert_parallel, utils

    expert_parallel.EPImplementationInterface.register(_EVEN_ROUTING, _even_routing)
    # One copy of the mesh says how a parameter is split, whatever the number of copies.
    size = max(tp, ep)
    plan = DistributedConfig(tp, fsdp_size=size // tp, ep_size=ep, ep_implementation=_EVEN_ROUTING)
    _torch.init_fake_group(size)
    try:
        names = ("pp", "dp_replicate", "fsdp", "tp"), ("pp", "dp_replicate", "efsdp", "ep")
        meshes = (
            init_device_mesh("cpu", (1, 1, size // inner, inner), mesh_dim_names=own)
            for inner, own in zip((tp, ep), names, strict=True)
        )
        # `from_pretrained` too ties weights only after it has split them.
        for module in model.modules():
            table = _torch.own_parameters(module)
            table.update({k: copy.deepcopy(p) for k, p in table.items()})
        try:
            model.maybe_distribute_model(model, plan, utils.TransformersDeviceMesh(*meshes))
        except ValueError as error:
            raise ConfigError(f"transformers cannot split the model so: {error}") from None
        model.tie_weights()
        group: Any = take_over_layout(model, config, None)[1]
        model_parallel.mark_split_parameters(model, config, group)
        yield
    finally:
        dist.destroy_process_group()


def find_experts(model: Any) -> tuple[int, list[list[int]], int] | None:
    """Describe the experts that transformers' expert plan would split, if the model has one.

    Returns their number, each layer's parameters, and the elements that a token sends to a layer.
    """
    if not getattr(model, "ep_plan", None):
        return None
    number = {parameter: param for param, parameter in enumerate(model.parameters())}
    layers = [
        module
        for module in model.modules()
        if hasattr(module, "num_experts") and any(p.dim() == 3 for p in module.parameters(False))
    ]
    config = model.config.get_text_config()
    # A few configs have a name of their own for this number, and Mixtral's is a fair guess then.
    chosen = getattr(config, "num_experts_per_tok", None) or 2
    params = [[number[parameter] for parameter in layer.parameters()] for layer in layers]
    return (layers[0].num_experts, params, chosen * config.hidden_size) if layers else None


def _even_routing(experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> Callable[..., Tensor]:
    """Stand in for transformers' all-to-all, whose sizes depend on the tokens.

    Every rank gets as many tokens as it sends.
    """
    forward, group = experts.forward, ep_mesh.get_group()

    def own_share(tokens: Tensor) -> Tensor:
        whole = DTensor.from_local(tokens, tp_mesh, [Replicate()])
        return whole.redistribute(placements=[Shard(0)]).to_local()

    def exchange(rows: Tensor) -> Tensor:
        # Only the shares' sum is traced, and the ranks need not divide it.
        return _torch.all_to_all(rows, group, [rows.shape[0], *[0] * (group.size() - 1)])

    def dispatch(tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        tokens, chosen, weights = map(own_share, (tokens, chosen, weights))
        arrived = exchange(tokens.repeat_interleave(chosen.shape[1], 0))
        numbers = chosen.reshape(-1, 1) % experts.num_experts
        results = exchange(forward(arrived, numbers, numbers.to(arrived.dtype)))
        total = (results.view(*weights.shape, -1) * weights[..., None]).sum(1)
        return DTensor.from_local(total, tp_mesh, [Shard(0)]).full_tensor()

    return dispatch
