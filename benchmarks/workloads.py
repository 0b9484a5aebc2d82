"""The models and the workloads."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]  # the arguments of a forward
IGNORED = -100  # the label that a loss does not count


@dataclass(frozen=True)
class Workload:
    batch: int
    sequence: int
    micro_steps: int
    link: str | None = None  # a rate for tc, shared by all ranks and both directions
    # Memory to spare. With it, all but the last micro-step skip the sync.
    budget: str | None = None
    checkpointing: bool = False  # Hugging Face's, of each block
    lora: bool = False
    tp_size: int = 1  # these two are for transformers' plans
    ep_size: int = 1
    sp_size: int = 1  # the ranks that split each sequence
    shape: str = "small"  # a key of `SHAPES`, unless the user names a model
    shards_all: bool = False  # whether zerograph shards its small parameters too
    offload: bool = False  # whether the optimizer's state and step are on the host
    by_layer: bool = False  # whether zerograph runs the micro-steps through `accumulate`
    limit: str | None = None  # zerograph's `memory_limit`
    fake_ranks: int | None = None  # run as the first of so many, whose collectives move nothing
    padded: str | None = None  # "sft", "dpo" or "grpo": the method whose padded rows a batch has
    changing: bool = False  # whether each step draws its length, from half of `sequence` to all


def _llama(vocabulary: int, layers: int, hidden: int, inner: int, heads: int, **more: Any) -> Any:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner}
    return {**sizes, "num_hidden_layers": layers, "num_attention_heads": heads, **more}


SHAPES = {
    "small": _llama(8192, 8, 512, 1376, 8),
    # For Muon, whose bf16 products are slow on most CPUs.
    "narrow": _llama(8192, 4, 128, 344, 2),
    "experts": _llama(8192, 4, 256, 512, 4, num_key_value_heads=4, num_local_experts=8),
    "1B": _llama(128256, 16, 2048, 8192, 32, num_key_value_heads=8, tie_word_embeddings=True),
    "1B / 8": _llama(16032, 16, 256, 1024, 4, num_key_value_heads=1, tie_word_embeddings=True),
    "tiny": _llama(64, 32, 16, 32, 2),
}

LORA_RANK = 16
_LONG = Workload(batch=2, sequence=1024, micro_steps=1, shape="1B / 8")
_BILLION = Workload(batch=1, sequence=4096, micro_steps=1, shape="1B")

WORKLOADS = {
    "accumulate": Workload(batch=1, sequence=128, micro_steps=4),
    "slow-link": Workload(batch=1, sequence=128, micro_steps=4, link="4gbit"),
    "by-layer": Workload(batch=1, sequence=128, micro_steps=4, by_layer=True),
    "by-layer-slow-link": Workload(1, 128, micro_steps=4, link="4gbit", by_layer=True),
    "by-layer-16": Workload(1, 128, micro_steps=16, link="4gbit", by_layer=True, limit="378MiB"),
    "single": Workload(batch=2, sequence=256, micro_steps=1),
    "spare": Workload(batch=1, sequence=128, micro_steps=4, budget="1GiB"),
    "checkpointing": Workload(batch=1, sequence=128, micro_steps=4, checkpointing=True),
    "lora": Workload(batch=1, sequence=128, micro_steps=4, checkpointing=True, lora=True),
    "long": _LONG,
    "long-checkpointing": replace(_LONG, checkpointing=True),
    **{name: replace(_LONG, batch=8, sequence=256, padded=name) for name in ("sft", "dpo", "grpo")},
    # A chosen and a rejected row. `preferences.py` has the step.
    "preferences": replace(_LONG, sequence=768),
    "startup": replace(_LONG, batch=4, sequence=128, padded="sft", changing=True),
    "host": Workload(batch=1, sequence=4, micro_steps=1, shape="tiny", shards_all=True),
    "narrow": Workload(batch=2, sequence=256, micro_steps=1, shape="narrow"),
    # For the two hosts, which run in bf16. A CPU without such instructions is very slow at that.
    "few-tokens": Workload(batch=1, sequence=8, micro_steps=1),
    "tensor-parallel": Workload(batch=2, sequence=128, micro_steps=1, tp_size=2),
    "expert-parallel": Workload(batch=2, sequence=128, micro_steps=1, shape="experts", ep_size=2),
    "sequence-parallel": replace(_LONG, batch=1, sequence=2048, sp_size=2),
    "1b": _BILLION,
    "1b-of-8": replace(_BILLION, fake_ranks=8),
    "1b-offload": replace(_BILLION, offload=True),
    "1b-grpo": replace(_BILLION, batch=8, sequence=1024, padded="grpo"),
}
# These need a GPU or belong to one measurement, and run only when they are asked for.
_ON_REQUEST = "1b", "1b-of-8", "1b-offload", "1b-grpo", "narrow", "few-tokens"
SPEED_WORKLOADS = [name for name in WORKLOADS if name not in ("preferences", "startup")]
DEFAULT_WORKLOADS = [name for name in SPEED_WORKLOADS if name not in _ON_REQUEST]


def model_config(name: str | None, shape: str = "small") -> Any:
    from transformers import AutoConfig, LlamaConfig, MixtralConfig

    kind = MixtralConfig if "num_local_experts" in SHAPES[shape] else LlamaConfig
    config = kind(**SHAPES[shape]) if name is None else AutoConfig.from_pretrained(name)
    config.use_cache, config.dtype = False, torch.float32
    return config


def build_model(name: str | None, workload: Workload | None = None, device: Any = "cpu") -> Any:
    """A causal language model with the same random weights at every call."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = model_config(name, workload.shape if workload else "small")
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config)
    if workload is not None and workload.tp_size * workload.ep_size > 1:
        model = _by_its_plans(model, workload)
    if workload is not None and workload.checkpointing:
        enable_checkpointing(model)
    if workload is not None and workload.lora:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")
        )
    # Without dropout, the contenders' losses can be compared. Only training blocks checkpoint.
    model.eval()
    for block in blocks_of(model):
        block.training = True
    return model


def _by_its_plans(model: Any, workload: Workload) -> Any:
    """Load the model again as transformers lays it out, with its FSDP2 over the other ranks."""
    from transformers.distributed import DistributedConfig

    tp, ep = workload.tp_size, workload.ep_size
    plan = DistributedConfig(tp, fsdp_size=torch.distributed.get_world_size() // tp, ep_size=ep)
    state = model.state_dict()
    return type(model).from_pretrained(
        None, config=model.config, state_dict=state, distributed_config=plan
    )


def enable_checkpointing(model: Any) -> None:
    # transformers has renamed it.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """The model's largest stack of layers."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()))


def draw_batches(
    workload: Workload, vocabulary: int, step: int, rank: int, device: torch.device
) -> list[Batch]:
    """One step's micro-batches for one rank."""
    generator = torch.Generator().manual_seed(step * 4096 + rank)
    length = workload.sequence
    if workload.changing:
        length = int(torch.randint(-(-length // 2), length + 1, (), generator=generator))
    shape = workload.micro_steps, workload.batch, length
    drawn = torch.randint(vocabulary, shape, generator=generator)
    if workload.padded is None:
        return [dict.fromkeys(("input_ids", "labels"), ids.clone().to(device)) for ids in drawn]
    batches = (_padded_batch(workload.padded, ids, generator) for ids in drawn)
    return [{name: tensor.to(device) for name, tensor in batch.items()} for batch in batches]


def _padded_batch(method: str, ids: Tensor, generator: torch.Generator) -> Batch:
    """Rows of a prompt, a completion and padding, as this method of fine-tuning has them."""
    rows, sequence = ids.shape

    def lengths(least: int, most: int) -> Tensor:
        """The bounds are those for rows of 256 tokens, and scale with the sequence."""
        drawn = torch.randint(least * sequence, most * sequence + 1, (rows,), generator=generator)
        return (drawn // 256).clamp(min=1)[:, None]

    if method == "sft":
        ends = lengths(24, 200)
        ends[0] = sequence
        prompts, sources = ends * 2 // 5, torch.arange(rows)
    elif method == "dpo":
        # As in TRL, the chosen rows come first, and the rejected ones follow in the same order.
        sources = torch.arange(rows) % ((rows + 1) // 2)
        prompts = lengths(64, 176)[sources]
        ends = prompts + lengths(24, 80)
    else:
        prompts, sources = lengths(160, 160), torch.zeros(rows, dtype=torch.long)
        ends = prompts + lengths(16, 96)
    in_prompt, is_real = torch.arange(sequence) < prompts, torch.arange(sequence) < ends
    ids = torch.where(in_prompt, ids[sources], ids).masked_fill(~is_real, 0)
    labels = ids.masked_fill(in_prompt | ~is_real, IGNORED)
    return {"input_ids": ids, "attention_mask": is_real.long(), "labels": labels}
