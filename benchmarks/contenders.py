"""Each contender wraps a fresh model and returns a function that takes one optimizer step."""

import contextlib
import importlib.util
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import expert, ulysses
from benchmarks.workloads import Batch, Workload, blocks_of, enable_checkpointing

Step = Callable[[list[Batch]], Tensor]

# On padded rows: zerograph without `padding_free` and `prefix_sharing`, and the expert unpadded.
DEFAULTS, PACKED = "zerograph-defaults", "fsdp2-expert-packed"
NO_COMMUNICATION = "no-communication"
EXPERTS = ("fsdp2-expert", "fsdp2-expert-chunked", PACKED)
# The expert with all micro-batches as one batch, with checkpointing and a chunked loss.
ONE_BATCH = "fsdp2-expert-one-batch"
PEERS = (*EXPERTS, ONE_BATCH, "fsdp2", "fsdp2-compile", "deepspeed", "transformers")
# They start in this order. Dynamo would make the expert's sizes dynamic after the packed expert's.
CONTENDERS = ("zerograph", DEFAULTS, *PEERS, NO_COMMUNICATION)
_TOKEN_FIELDS = "padding_free", "prefix_sharing"


@dataclass(frozen=True)
class Setting:
    workload: Workload
    device: torch.device
    bf16: bool = False
    stage: int = 3
    # Fields of zerograph's config. A peer gets its own spelling of each.
    options: Mapping[str, Any] = field(default_factory=dict)
    wraps: bool = False  # whether zerograph steps through its own optimizer


def available(name: str) -> bool:
    return name != "deepspeed" or importlib.util.find_spec("deepspeed") is not None


def suits(name: str, workload: Workload) -> bool:
    """The chunked loss needs several chunks, and only some contenders have offload here."""
    if workload.padded or name in (DEFAULTS, PACKED):
        return bool(workload.padded) and name in ("zerograph", DEFAULTS, "fsdp2-expert", PACKED)
    if workload.tp_size * workload.ep_size > 1 or name == "transformers":
        return workload.tp_size * workload.ep_size > 1 and name in ("zerograph", "transformers")
    if workload.sp_size > 1 and name not in ("zerograph", "deepspeed", *EXPERTS):
        return False
    if workload.offload and name not in ("zerograph", *EXPERTS):
        return False
    if name == ONE_BATCH:
        return workload.by_layer
    tokens = workload.batch * workload.sequence
    return name != "fsdp2-expert-chunked" or tokens > 2 * expert.CHUNK_TOKENS["cpu"]


def build(name: str, model: Any, setting: Setting) -> Step:
    if name == ONE_BATCH:
        enable_checkpointing(model)
        workload = replace(setting.workload, checkpointing=True)
        whole = build("fsdp2-expert-chunked", model, replace(setting, workload=workload))
        return lambda batches: whole([{k: torch.cat([b[k] for b in batches]) for k in batches[0]}])
    if name == DEFAULTS:
        options = {**setting.options, **dict.fromkeys(_TOKEN_FIELDS, False)}
        return build("zerograph", model, replace(setting, options=options))
    if name.startswith("fsdp2"):
        step = _fsdp2(name, model, setting)
    else:
        builders = {"zerograph": _zerograph, "deepspeed": _deepspeed}
        builders |= {"transformers": _transformers, NO_COMMUNICATION: _no_communication}
        step = builders[name](model, setting)
    if setting.workload.sp_size > 1 and name != "zerograph":
        step = ulysses.on_slices(step, setting.workload.sp_size)
    if setting.workload.checkpointing and name in (*EXPERTS, "fsdp2-compile", NO_COMMUNICATION):
        return compiling_checkpoints(step)
    return step


def compiling_checkpoints(step: Step) -> Step:
    """Without this, Dynamo gives up on Hugging Face's checkpoints, and the blocks run eagerly."""
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)(step)


def adamw(parameters: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=1e-4, fused=True)


def _trainable(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _accumulate(model: Any, batches: list[Batch], no_sync: Any = contextlib.nullcontext) -> Tensor:
    losses = []
    for batch in batches:
        with contextlib.nullcontext() if batch is batches[-1] else no_sync():
            loss = model(**batch).loss
            (loss / len(batches)).backward()
        losses.append(loss.detach())
    return torch.stack(losses).mean()


def _plain_loop(model: Any, no_sync: Any, optimizer: Any = None) -> Step:
    optimizer = optimizer or adamw(_trainable(model))

    def step(batches: list[Batch]) -> Tensor:
        loss = _accumulate(model, batches, no_sync)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _transformers(model: Any, setting: Setting) -> Step:
    """The model has transformers' FSDP2 already. torch's fused AdamW takes one mesh at a time."""
    groups = defaultdict(list)
    for parameter in _trainable(model):
        groups[parameter.device_mesh].append(parameter)
    optimizer = adamw([{"params": parameters} for parameters in groups.values()])
    return _plain_loop(model, contextlib.nullcontext, optimizer)


def zerograph_config(setting: Setting) -> dict[str, Any]:
    workload = setting.workload
    fields: dict[str, Any] = {"stage": setting.stage, "memory_budget": workload.budget}
    if setting.bf16:
        fields["precision"] = "bf16"
    if workload.limit:
        fields["memory_limit"] = workload.limit
    if workload.sp_size > 1:
        fields["sequence_parallel_size"] = workload.sp_size
    if workload.shards_all:
        fields["persistence_threshold"] = 0
    if workload.offload:
        fields["offload_optimizer"] = "cpu"
    if workload.padded:
        fields |= dict.fromkeys(_TOKEN_FIELDS, True)
    return {**fields, **setting.options}


def _zerograph(model: Any, setting: Setting) -> Step:
    import zerograph

    zerograph.compile(model, zerograph.Config(**zerograph_config(setting)))
    optimizer = adamw(_trainable(model))
    if setting.wraps or setting.workload.offload:
        optimizer = zerograph.Optimizer(model, optimizer)
    if not setting.workload.by_layer:
        return _plain_loop(model, model.no_sync, optimizer)

    def step(batches: list[Batch]) -> Tensor:
        losses = zerograph.accumulate(
            model, lambda batch: model(**batch).loss / len(batches), batches
        )
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).sum()

    return step


def shard_with_fsdp2(name: str, model: Any, setting: Setting) -> None:
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    options: dict[str, Any] = {"mesh": DeviceMesh.from_group(dist.group.WORLD, setting.device.type)}
    if size := setting.options.get("shard_size"):
        shape, names = (dist.get_world_size() // size, size), ("replicate", "shard")
        options["mesh"] = init_device_mesh(setting.device.type, shape, mesh_dim_names=names)
    if setting.bf16:
        sent = torch.bfloat16 if "communication_data_type" in setting.options else torch.float32
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=sent)
    if setting.workload.budget:
        options["reshard_after_forward"] = False
    if setting.workload.offload:
        options["offload_policy"] = CPUOffloadPolicy()
    blocks = blocks_of(model)
    for block in blocks:
        if name == "fsdp2-compile":
            block.compile()
        stays = name in EXPERTS and block is blocks[-1]
        fully_shard(block, **options | ({"reshard_after_forward": False} if stays else {}))
        if name in EXPERTS:
            # This leaves FSDP2's hooks outside the compiled code, where they break no graph. It
            # comes last, since only the forward of the class that FSDP2 has just made checkpoints.
            block.forward = torch.compile(block.forward)
    fully_shard(model, **options)
    if name in EXPERTS and setting.device.type == "cpu":
        expert.use_pairwise_transport([*blocks, model])


def _fsdp2(name: str, model: Any, setting: Setting) -> Step:
    if setting.workload.sp_size > 1:
        ulysses.use_the_experts(model, setting.workload.sp_size)
    shard_with_fsdp2(name, model, setting)
    if setting.workload.padded and name in EXPERTS:
        from benchmarks import padded_expert

        (padded_expert.unpad if name == PACKED else padded_expert.skip_ignored_labels)(model)
    elif name == "fsdp2-expert":
        expert.compile_loss(model)
    elif name == "fsdp2-expert-chunked":
        expert.chunk_loss(model, setting.device)

    def set_last(last: bool) -> None:
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last)
        model.set_is_last_backward(last)

    @contextlib.contextmanager
    def no_sync() -> Iterator[None]:
        """Keep the weights gathered and the gradients whole until the last micro-step."""
        set_last(False)
        yield
        set_last(True)

    return _plain_loop(model, no_sync if setting.workload.budget else contextlib.nullcontext)


def real_deepspeed(device: torch.device) -> Any:
    import deepspeed

    if device.type == "cpu":
        # Its shared-memory collectives would go round the link that is being measured.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def _deepspeed(model: Any, setting: Setting) -> Step:
    deepspeed = real_deepspeed(setting.device)
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": setting.workload.batch,
        "gradient_accumulation_steps": setting.workload.micro_steps,
        "gradient_clipping": 0.0,
        "steps_per_print": 10**9,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": setting.bf16},
        "zero_optimization": {
            "stage": 3,
            "stage3_max_live_parameters": 1e7,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": 4e6,
            "reduce_bucket_size": 4e6,
            "zero_hpz_partition_size": setting.options.get("hpz_partition_size", 1),
        },
    }
    if setting.workload.budget:
        # It refuses no_sync at stage 3, but can keep the weights from forward to backward.
        del config["zero_optimization"]["stage3_max_live_parameters"]
        del config["zero_optimization"]["stage3_max_reuse_distance"]
    optimizer = adamw(_trainable(model.to(setting.device)))
    if setting.options.get("offload_optimizer"):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        optimizer = DeepSpeedCPUAdam(model.parameters(), lr=1e-4, weight_decay=0.01)
    mpu = None
    if (size := setting.workload.sp_size) > 1:
        deepspeed.init_distributed(dist.get_backend())
        mpu = ulysses.register_deepspeeds(model, size, setting.workload.batch)
        config["sequence_parallel_size"] = size
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)

    def step(batches: list[Batch]) -> Tensor:
        losses = []
        for batch in batches:
            loss = engine(**batch).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    return step


def _no_communication(model: Any, setting: Setting) -> Step:
    """The compiled model with no communication, and one rank's share of the optimizer's work."""
    model.to(setting.device, torch.bfloat16 if setting.bf16 else None)
    if setting.workload.checkpointing:
        # The hook that checkpointing puts on the embeddings can break the whole model's graph.
        for block in blocks_of(model):
            block.compile()
    else:
        model = torch.compile(model)

    def share(tensor: Tensor) -> Tensor:
        return tensor.detach().view(-1)[: tensor.numel() // dist.get_world_size()]

    shares = {parameter: share(parameter) for parameter in _trainable(model)}
    optimizer = adamw(shares.values())

    def step(batches: list[Batch]) -> Tensor:
        loss = _accumulate(model, batches)
        for parameter, own in shares.items():
            own.grad = None if parameter.grad is None else share(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        model.zero_grad()
        return loss

    return step
