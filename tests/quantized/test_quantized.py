"""Frozen weights in 4 and 8 bits are sharded and gathered as they are packed."""

import copy
import functools
import json

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import zerograph
from benchmarks import window
from tests.hf.test_transformers import DECODER, tokens
from tests.ranks import on_ranks, slow
from tests.world import World, capture, data, runtime_of
from zerograph import cli

KINDS = "bnb", "bnb nested", "int8", "nf4", "hooks"


def build(kind, **options):
    # Importing the libraries takes seconds, which only the ranks need to spend.
    from tests.quantized import formats

    return formats.build(kind, **options)


def loss_of(model, *key):
    return model(data(*key, shape=(3, 128))).float().square().mean()


def train(model, over_ranks, steps=range(2)):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=5)
    for step in steps:
        over_ranks(functools.partial(loss_of, model, step)).backward()
        optimizer.step()
        optimizer.zero_grad()


def adapters(model):
    whole = getattr(model, "no_sync", None) and zerograph.full_state_dict(model)
    state = whole or model.state_dict()
    return {k: v.to("cpu", copy=True) for k, v in state.items() if ".up." in k or ".down." in k}


@pytest.mark.parametrize(
    ("kind", "captured"),
    [
        *((kind, False) for kind in KINDS),
        ("bnb nested", True),
        *(slow(kind, True) for kind in ("bnb", "int8", "nf4", "hooks")),
    ],
)
@on_ranks(2, 3)
def test_adapters_train_as_in_one_process_and_only_packed_bytes_are_held(world, kind, captured):
    reference, model = build(kind), world.compile(build(kind), capture="blocks")
    before = adapters(reference)
    train(reference, world.mean)
    with capture(captured):
        train(model, world.own)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            saved = []
            model(data(0, shape=(3, 128))).sum().backward()
    torch.testing.assert_close(adapters(model), adapters(reference))
    assert max((before[k] - v).abs().max() for k, v in adapters(reference).items()) > 1e-3
    assert max(tensor.numel() for tensor in saved) <= 3 * 128 and runtime_of(model).widest <= 2

    explanation = zerograph.explain(model)
    assert bool(explanation.graphs) == captured != bool(explanation.read_eagerly)
    assert f"{4 * 128 * 128:,} of them are quantized as" in explanation.summary()
    share = 0.3 if kind.startswith(("bnb", "nf4")) else 0.53
    packed = model[0].base.weight
    assert packed.numel() < share * 2 * 128 * 128
    assert packed.to_local().nbytes <= -(-packed.numel() // world.size)


@pytest.mark.parametrize("settings", [{"backend": "inductor"}, slow({"memory_limit": "1GiB"})])
@on_ranks(2)
def test_inductor_and_the_memory_limit_take_them(world, settings):
    reference, model = build("bnb nested", blocks=2), build("bnb nested", blocks=2)
    world.compile(model, **settings)
    for each, over_ranks in ((reference, world.mean), (model, world.own)):
        train(each, over_ranks, steps=[0])
    torch.testing.assert_close(adapters(model), adapters(reference))
    explanation = zerograph.explain(model)
    assert not explanation.read_eagerly
    assert "memory_limit" not in settings or explanation.memory_plan.peak


@on_ranks(2)
def test_4_bit_layers_send_under_three_tenths_of_what_bf16_ones_do(world):
    sent = {}
    for kind in ("bnb", "plain"):
        bases = nn.Sequential(*(block.base for block in build(kind)))
        model = world.compile(bases, precision="bf16")
        with capture(False):
            model(data(0, shape=(3, 128)).requires_grad_()).sum().backward()
        sent[kind] = runtime_of(model).communicator.traffic.sent_bytes
    assert 0 < sent["bnb"] < 0.3 * sent["plain"]


@pytest.mark.parametrize(("kind", "stage"), [("bnb nested", 3), ("int8", 2), slow("nf4", 0)])
@on_ranks(2)
def test_whole_weights_are_the_librarys_objects(world, kind, stage):
    reference, model, x = (
        build(kind),
        world.compile(build(kind), stage=stage),
        data(0, shape=(3, 128)),
    )
    state = zerograph.full_state_dict(model)
    assert {k: type(v) for k, v in state.items()} == {
        k: type(v) for k, v in reference.state_dict().items()
    }
    with zerograph.unwrap_model_for_generation(model), torch.no_grad():
        assert type(model[0].base.weight) is type(reference[0].base.weight)
        torch.testing.assert_close(model(x), reference(x))
    dense = dict(zerograph.named_full_parameters(model))
    product = nn.functional.linear(x, dense["0.base.weight"], dense["0.base.bias"])
    torch.testing.assert_close(product, reference[0].base(x))
    with capture(False), torch.no_grad():
        twin = copy.deepcopy(model)
        for parameter in twin.parameters():
            parameter.zero_()
        twin.load_state_dict(state)
        torch.testing.assert_close(twin(x), reference(x))
    with pytest.raises(zerograph.CheckpointError, match="quantize them alike"):
        twin.load_state_dict(build("plain").state_dict())


@on_ranks(4)
def test_a_checkpoint_resumes_on_fewer_ranks_and_refuses_another_format(world, tmp_path):
    reference, model = build("bnb nested"), world.compile(build("bnb nested"))
    with capture(False):
        train(model, world.own, steps=[0])
    zerograph.save(tmp_path, model)
    train(reference, world.mean, steps=[0])
    with pytest.raises(zerograph.CheckpointError, match="as nf4 128x128, and this model as fp4"):
        zerograph.load(tmp_path, world.compile(build("bnb")))
    with pytest.raises(zerograph.CheckpointError, match="is quantized, and only its library"):
        zerograph.export(model, tmp_path / "export")
    group = dist.new_group([0, 1])
    if world.rank < 2:
        pair = World(group)
        resumed = pair.compile(build("bnb nested"), stage=2)
        with torch.no_grad(), capture(False):
            resumed[1].base.weight.zero_()
        zerograph.load(tmp_path, resumed)
        with capture(False):
            train(resumed, pair.own, steps=[1])
        train(reference, pair.mean, steps=[1])
        torch.testing.assert_close(adapters(resumed), adapters(reference))


@on_ranks(2)
def test_a_subclass_that_trains_is_refused(world):
    model = build("hooks", blocks=1).requires_grad_()
    with pytest.raises(zerograph.UnsupportedError, match="Hooked that requires a gradient"):
        world.compile(model)


def quantization_config(kind):
    if kind == "int8":
        from torchao.quantization import Int8WeightOnlyConfig

        return transformers.TorchAoConfig(Int8WeightOnlyConfig())
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)


@pytest.mark.parametrize(
    ("kind", "adapts_later"), [("bnb", False), slow("bnb", True), slow("int8", False)]
)
@on_ranks(2)
def test_qlora_quantizes_as_it_loads(world, tmp_path, kind, adapts_later):
    if world.rank == 0:
        sizes = {**DECODER, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 8}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(tmp_path)
    dist.barrier(world.group)

    def adapt(base):
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))

    kind_of_model = transformers.AutoModelForCausalLM
    plain = kind_of_model.from_pretrained(tmp_path, quantization_config=quantization_config(kind))
    reference = adapt(plain).train()
    models = []

    def load():
        model = zerograph.hf.from_pretrained(
            kind_of_model,
            tmp_path,
            zerograph.Config(backend="eager", persistence_threshold=1000),
            process_group=world.group,
            adapt=None if adapts_later else adapt,
            quantization_config=quantization_config(kind),
        )
        models.append(model)

    peak, (model,) = window.peak_bytes(load, torch.device("cpu")), models
    # The profiler counts the mapping of the file, which has all weights in fp32.
    in_fp32 = (tmp_path / "model.safetensors").stat().st_size
    assert peak - in_fp32 < 0.3 * in_fp32
    assert sum(p.to_local().nbytes for p in model.parameters()) < 0.15 * in_fp32
    model = (adapt(model) if adapts_later else model).train()
    for each, over_ranks in ((reference, world.mean), (model, world.own)):
        with capture(False):
            over_ranks(lambda r, each=each: each(tokens(r), labels=tokens(r)).loss).backward()
        torch.optim.SGD(each.parameters(), lr=1).step()
    folder = tmp_path / "adapter"
    model.save_pretrained(folder)
    expected = peft.get_peft_model_state_dict(reference)
    torch.testing.assert_close(peft.load_peft_weights(folder), expected)
    merged = dict(zerograph.named_full_parameters(model))
    layer, x = reference.base_model.model.model.layers[0].self_attn.q_proj, data(0, shape=(3, 128))
    name = next(name for name in merged if name.endswith("layers.0.self_attn.q_proj.weight"))
    torch.testing.assert_close(x @ merged[name].T, layer(x))


def test_the_offline_schedule_counts_4_bit_weights(tmp_path, capsys):
    sizes = {**DECODER, "hidden_size": 256, "intermediate_size": 512, "dtype": "bfloat16"}
    transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    found = []
    for flags in ([], ["--load-in-4bit"]):
        words = ["schedule", tmp_path, "--world-size=4", "--lora=1", "--seq=8", "--format=json"]
        cli.main([*map(str, words), *flags])
        found.append(json.loads(capsys.readouterr().out))
    plain, packed = found
    assert packed["time"]["compute_seconds"] == plain["time"]["compute_seconds"]
    # The embeddings, the norms and the adapters are the same in both.
    saved = plain["memory"]["model_states"]["parameters"]
    saved -= packed["memory"]["model_states"]["parameters"]
    less_sent = plain["traffic"]["sent_bytes_per_step"] - packed["traffic"]["sent_bytes_per_step"]
    with torch.device("meta"):
        layers = transformers.LlamaModel(transformers.LlamaConfig(**sizes)).layers
    shard = sum(2 * p.numel() for p in layers.parameters() if p.dim() == 2) / 4
    assert 0.7 < saved / shard < 0.75 and less_sent >= 3 * saved
