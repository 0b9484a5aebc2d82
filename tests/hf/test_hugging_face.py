"""From `from_pretrained` to `export`, with the real libraries."""

import functools
import os
from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainingArguments

import zerograph
from benchmarks import window
from tests.hf.test_transformers import DECODER, build, loss_of
from tests.launching import torchrun
from tests.models import Awkward, Block
from tests.ranks import on_ranks, slow
from tests.stacks.jobs import tokenizer
from tests.world import capture, plain_loop, runtime_of
from zerograph import cli
from zerograph.checkpoint import tensor_files
from zerograph.hf.auto_values import merge
from zerograph.hf.by_layer import why_in_turn

EAGER = zerograph.Config(backend="eager", persistence_threshold=0)


def both_exports(world, model, folder):
    """From the model, and offline from its checkpoint."""
    zerograph.export(model, folder / "live")
    zerograph.save(folder / "checkpoint", model)
    if world.rank == 0:
        cli.main(["export", str(folder / "checkpoint"), str(folder / "offline")])
    dist.barrier(world.group)
    return folder / "live", folder / "offline"


@pytest.mark.parametrize("name", ["gpt2", "mixtral", slow("t5")])
@on_ranks(2, 3)
def test_load_train_and_export(world, tmp_path, name):
    reference = build(name).eval()
    reference.save_pretrained(tmp_path / "source")
    dist.barrier(world.group)
    kind = type(reference)
    model = zerograph.hf.from_pretrained(
        kind, tmp_path / "source", EAGER, process_group=world.group
    )
    plain_loop(loss_of, steps=1)(reference, world.mean)
    with capture(False):
        plain_loop(loss_of, steps=1)(model, world.own)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_files, "_LARGEST_FILE", 9000)
        zerograph.export(model, tmp_path / "live")
        assert (tmp_path / "live" / "model.safetensors.index.json").exists()
        torch.testing.assert_close(
            kind.from_pretrained(tmp_path / "live").state_dict(), reference.state_dict()
        )
    for folder in both_exports(world, model, tmp_path):
        loaded, report = kind.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()) and loaded.num_parameters() == reference.num_parameters()
        torch.testing.assert_close(loaded.state_dict(), reference.state_dict())
        assert len(os.listdir(folder)) == 3


@on_ranks(4)
def test_loading_never_holds_the_whole_model(world, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 8}
    reference = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | sizes))
    reference.bfloat16().save_pretrained(tmp_path)
    dist.barrier(world.group)

    def load():
        options = {"process_group": world.group, "dtype": torch.float32}
        zerograph.hf.from_pretrained(AutoModelForCausalLM, tmp_path, EAGER, **options)

    # The profiler counts the mapping of the file, whose pages are given back as it is read.
    peak = (
        window.peak_bytes(load, torch.device("cpu"))
        - (tmp_path / "model.safetensors").stat().st_size
    )
    assert peak < 0.45 * 4 * reference.num_parameters()


@on_ranks(1)
def test_a_buffer_that_is_edited_while_the_file_is_mapped_keeps_its_edit(world, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)

    def adapt(base):
        base.embedder.embedder.normalization.running_mean.fill_(3)
        base.head = torch.nn.Linear(4, 4)
        return base

    options = {"adapt": adapt, "process_group": world.group}
    model = zerograph.hf.from_pretrained(transformers.ResNetModel, tmp_path, EAGER, **options)
    assert model.embedder.embedder.normalization.running_mean.tolist() == [3] * 4


@pytest.mark.exhaustive
@on_ranks(2)
def test_a_pretrained_model_from_the_hub(world, tmp_path):
    name = "distilbert/distilgpt2"
    try:
        reference = AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"The hub does not serve {name}: {error}")
    model = zerograph.hf.from_pretrained(
        AutoModelForCausalLM, name, EAGER, process_group=world.group
    )
    with capture(False):
        torch.testing.assert_close(loss_of(model, 0), loss_of(reference, 0))
    zerograph.export(model, tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["awkward", "experts"])
@on_ranks(4)
def test_other_models_export_their_state_dict(world, tmp_path, kind):
    model = Awkward() if kind == "awkward" else zerograph.MoE(6, Block(), 4, ep_size=2)
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape) * 3)
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    for folder in both_exports(world, world.compile(model), tmp_path):
        torch.testing.assert_close(
            load_file(folder / "model.safetensors"), expected, atol=0, rtol=0
        )


@pytest.mark.parametrize(
    ("reentrant", "captured"), [(False, False), (True, False), slow(False, True)]
)
@on_ranks(2)
def test_lora_with_checkpointing_on_a_frozen_bf16_base(world, tmp_path, reentrant, captured):
    def adapt(base):
        torch.manual_seed(1)
        base.activation_checkpointing_enable({"use_reentrant": reentrant})
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(base, lora).train()

    source = tmp_path / "source"
    build("llama").bfloat16().save_pretrained(source)
    dist.barrier(world.group)
    reference = adapt(AutoModelForCausalLM.from_pretrained(source))
    options = {"adapt": adapt, "process_group": world.group}
    model = zerograph.hf.from_pretrained(AutoModelForCausalLM, source, EAGER, **options)
    optimizers = [
        torch.optim.AdamW(each.parameters(), 0.01, eps=0.01) for each in (reference, model)
    ]
    for each, optimizer, over_ranks in zip(
        (reference, model), optimizers, (world.mean, world.own), strict=True
    ):
        with capture(captured):
            over_ranks(lambda rank, each=each: loss_of(each, rank)).backward()
        optimizer.step()

    for name, parameter in model.named_parameters():
        trains = "lora_" in name
        assert parameter.dtype == (torch.float32 if trains else torch.bfloat16)
        assert (parameter.grad is not None) == (parameter in optimizers[1].state) == trains
    assert runtime_of(model).communicator.traffic.reductions == 2
    for folder in both_exports(world, model, tmp_path):
        names = ["README.md", "adapter_config.json", "adapter_model.safetensors"]
        assert sorted(os.listdir(folder)) == names
        loaded = peft.PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(source), folder
        )
        torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
    with zerograph.unwrap_model_for_generation(model), torch.no_grad():
        model.merge_adapter()
        assert loss_of(model, 0).item() == pytest.approx(loss_of(reference, 0).item(), rel=0.01)
        model.unmerge_adapter()


@pytest.mark.processes
def test_the_trainers_equal_the_stock_ones_under_ddp_and_the_examples_run(tmp_path):
    options = {"CUDA_VISIBLE_DEVICES": "", "TORCH_COMPILE_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    assert torchrun(2, "-m", "tests.trainers", tmp_path, **options).count("passed") == 2


def test_a_trainer_whose_private_method_was_renamed_is_refused(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_clip_grad_norm")
    with pytest.raises(zerograph.UnsupportedError, match="has no _clip_grad_norm"):
        zerograph.hf.Trainer(build("llama"))


def test_the_trainer_accumulates_by_layer_only_where_no_code_of_the_scripts_lies_between(
    tmp_path, monkeypatch
):
    def cause(kind=zerograph.hf.Trainer, model=None, arguments=TrainingArguments, **options):
        args = arguments(tmp_path, use_cpu=True, bf16=False, report_to="none")
        data = datasets.Dataset.from_dict({"input_ids": [[1, 2, 3]]})
        trainer = kind(
            model or build("llama"),
            args,
            train_dataset=data,
            processing_class=tokenizer(),
            **options,
        )
        return why_in_turn(trainer, trainer.model)

    class SFTTrainer(zerograph.hf.TrainerMixin, trl.SFTTrainer):
        def log(self, *args, **kwargs):
            self.helper()

        def helper(self):
            pass

    class Trainer(zerograph.hf.Trainer):
        @torch.enable_grad()
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    class AfterSteps(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            pass

    class BetweenSteps(transformers.TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            pass

    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    assert cause(callbacks=[AfterSteps], compute_metrics=lambda _: {}) is None
    assert cause(SFTTrainer, arguments=trl.SFTConfig, peft_config=adapter) is None
    assert "Trainer.compute_loss" in cause(Trainer)
    assert "compute_loss_func" in cause(compute_loss_func=lambda *_, **__: 0)
    assert "BetweenSteps.on_substep_end" in cause(callbacks=[BetweenSteps])
    model = build("llama")
    model.model.layers[0].mlp = Block()
    assert "Block" in cause(model=model)
    kind = type(model.model.norm)
    monkeypatch.setattr(kind, "forward", functools.wraps(kind.forward)(lambda self, x: x))
    assert "LlamaRMSNorm.forward" in cause()


def test_the_trainer_drops_no_setting_of_its_config_or_of_a_compiled_models():
    args, compiled = SimpleNamespace(bf16=False), zerograph.Config(gradient_clipping=0.5)
    assert merge(zerograph.Config(stage=0), compiled, args).gradient_clipping == 0.5
    assert merge(zerograph.Config(gradient_clipping=0), compiled, args).gradient_clipping == 0
    with pytest.raises(zerograph.ConfigError, match="'precision' is 'bf16', and the model was"):
        merge(zerograph.Config(precision="bf16"), compiled, args)
