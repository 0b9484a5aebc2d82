"""Our trainers beside the stock ones, under torchrun: `trainers.py FOLDER`."""

import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl

import zerograph
from tests.hf.test_transformers import build, tokens
from tests.launching import ROOT
from tests.stacks import jobs
from tests.stacks.jobs import tokenizer
from tests.standins import trl_head
from zerograph.hf import by_layer

FOLDER = Path(sys.argv[1])
# Seven micro-batches on each rank, so an epoch ends in a window of one. Lengths differ.
ROWS = [tokens(row, length=3 + row % 4)[0].tolist() for row in range(28)]
DATA = datasets.Dataset.from_dict({"input_ids": ROWS})
ARGUMENTS = {
    "use_cpu": True,
    "ddp_backend": "gloo",
    "report_to": "none",
    "disable_tqdm": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 2,
    "learning_rate": 0.3,
    "adam_epsilon": 0.01,
    "weight_decay": 0.1,
    "max_grad_norm": 0.4,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "logging_steps": 1,
    "load_best_model_at_end": True,
    "greater_is_better": True,
    "warmup_steps": 1,
}
ONE_EPOCH = {"eval_strategy": "no", "save_strategy": "no", "load_best_model_at_end": False}
ONE_EPOCH |= {"num_train_epochs": 1}
GAIN = [1.0]
AUTO = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 20},
    **dict.fromkeys(
        ("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    ),
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
    },
    "zerograph": {"backend": "eager"},
}


def make(kind, name, arguments=transformers.TrainingArguments, settings=(), **options):
    torch.manual_seed(0)
    options.setdefault(
        "data_collator", transformers.DataCollatorForLanguageModeling(tokenizer(), False)
    )
    args = arguments(str(FOLDER / name), **ARGUMENTS | dict(settings))
    data = {"train_dataset": DATA, "eval_dataset": DATA.select(range(7))}
    return kind(model=build("llama"), args=args, processing_class=tokenizer(), **data, **options)


def outcome(trainer, resume=None):
    trainer.train(resume)
    logs = trainer.state.log_history
    figures = {
        k: [float(log[k]) for log in logs if k in log]
        for k in ("loss", "grad_norm", "eval_loss", "learning_rate")
    }
    is_ours = isinstance(trainer, zerograph.hf.TrainerMixin)
    weights = zerograph.full_state_dict(trainer.model) if is_ours else trainer.model.state_dict()
    return figures, weights, trainer.evaluate()["eval_loss"], trainer.state.best_global_step


def check_the_trainer():
    expected = outcome(make(transformers.Trainer, "stock"))
    assert expected[3] < 6 and max(expected[0]["grad_norm"]) > 0.4
    ours = outcome(trainer := make(zerograph.hf.Trainer, "ours", zerograph_config=AUTO))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    trainer.save_model(FOLDER / "model")
    dist.barrier()
    saved = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "model")
    torch.testing.assert_close(saved.state_dict(), ours[1], atol=0, rtol=0)

    # A job that was killed as it wrote its last checkpoint goes on from the one before.
    if dist.get_rank() == 0:
        (FOLDER / "ours" / "checkpoint-6" / "trainer_state.json").unlink()
        shutil.copytree(FOLDER / "stock" / "checkpoint-4", FOLDER / "moved")
    dist.barrier()
    resumed = outcome(make(zerograph.hf.Trainer, "ours", zerograph_config=AUTO), resume=True)
    torch.testing.assert_close(resumed, ours, atol=0, rtol=0)
    moved = make(
        zerograph.hf.Trainer,
        "stock",
        zerograph_config={"zerograph": {"stage": 2, "backend": "eager"}},
    )
    torch.testing.assert_close(
        outcome(moved, str(FOLDER / "moved")), expected, atol=1e-4, rtol=1e-4
    )


@torch._dynamo.config.patch(disable=False)
def check_a_memory_limit():
    # The budget has no room to keep a unit, so micro-batches are faster together.
    own = {"backend": "eager", "memory_limit": "auto", "memory_budget": "36KiB"}
    config = {**AUTO, "zerograph": own}
    stock = make(transformers.Trainer, "free", settings=ONE_EPOCH)
    ours = make(zerograph.hf.Trainer, "limited", settings=ONE_EPOCH, zerograph_config=config)
    ours.train_dataset = stock.train_dataset = DATA.select(range(24))
    torch.testing.assert_close(ours.train().training_loss, stock.train().training_loss)
    weights = zerograph.full_state_dict(ours.model)
    torch.testing.assert_close(weights, stock.model.state_dict(), atol=1e-4, rtol=1e-4)
    explanation = zerograph.explain(ours.model)
    assert explanation.memory_plan.peak and explanation.graphs and explanation.job.group_size == 3


def check_state_between_micro_batches():
    def with_a_global(base):
        class Trainer(base):
            def compute_loss(self, model, inputs, *args, **kwargs):
                GAIN[0] = 1 + inputs["input_ids"].sum().item() % 5
                return super().compute_loss(model, inputs, *args, **kwargs)

        return Trainer

    def read_the_global(model):
        mlp = model.model.layers[1].mlp
        mlp.act_fn.forward = lambda x: GAIN[0] * torch.nn.functional.silu(x)

    def carry_the_loss(model):
        plain, model.latest = model.loss_function, 0.0

        def loss_function(**inputs):
            loss = plain(**inputs) * (1 + model.latest / 4)
            model.latest = loss.item()
            return loss

        model.loss_function = loss_function

    def compare(wrap, change, **own):
        stock = make(wrap(transformers.Trainer), "free", settings=ONE_EPOCH)
        config = {**AUTO, "zerograph": {"backend": "eager", **own}}
        ours = make(wrap(zerograph.hf.Trainer), "free", settings=ONE_EPOCH, zerograph_config=config)
        for trainer in (stock, ours):
            change(trainer.model)
        torch.testing.assert_close(ours.train().training_loss, stock.train().training_loss)
        weights = zerograph.full_state_dict(ours.model)
        torch.testing.assert_close(weights, stock.model.state_dict(), atol=1e-4, rtol=1e-4)

    compare(with_a_global, read_the_global, memory_limit="auto")
    # As if a library's model did this: the group is undone, and runs again in turn.
    with mock.patch.object(by_layer, "_can_accumulate", lambda _: True):
        compare(lambda base: base, carry_the_loss)


def check_a_callback_gets_clipped_gradients():
    class Freezing(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            model.lm_head.weight.grad.zero_()

    options = {"settings": ONE_EPOCH, "callbacks": [Freezing]}
    expected = outcome(make(transformers.Trainer, "free", **options))
    ours = outcome(make(zerograph.hf.Trainer, "free", zerograph_config=AUTO, **options))
    assert max(expected[0]["grad_norm"]) > 0.4
    torch.testing.assert_close(ours[:2], expected[:2], atol=1e-4, rtol=1e-4)


def check_a_count_of_labels_that_fp16_cannot_hold():
    rows = tokens(0, length=17)[:1].expand(4096, -1).tolist()
    settings = ONE_EPOCH | {"per_device_train_batch_size": 2048, "gradient_accumulation_steps": 1}
    config = {**AUTO, "fp16": {"enabled": True, "initial_scale_power": 12}}
    figures = []
    for kind, options in (
        (transformers.Trainer, {}),
        (zerograph.hf.Trainer, {"zerograph_config": config}),
    ):
        collate = transformers.default_data_collator
        trainer = make(kind, "many", settings=settings, data_collator=collate, **options)
        trainer.train_dataset = [{"input_ids": row, "labels": row} for row in rows]
        trainer.train()
        figures.append([trainer.state.log_history[0][key] for key in ("loss", "grad_norm")])
    assert figures[1] == pytest.approx(figures[0], rel=0.02)


def check_auto_in_a_scheduler_and_in_fp16():
    params = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
    scheduler = {"type": "WarmupDecayLR", "params": dict.fromkeys(params, "auto")}
    config = {**AUTO, "scheduler": scheduler, "fp16": {"enabled": True, "initial_scale_power": 4}}
    settings = {"save_strategy": "no", "load_best_model_at_end": False, "warmup_steps": 2}
    trainer = make(zerograph.hf.Trainer, "auto", settings=settings, zerograph_config=config)
    figures = outcome(trainer)[0]
    assert figures["learning_rate"] == pytest.approx([0, 0, 0.3, 0.3, 0.225, 0.15])
    assert 0.3 < figures["grad_norm"][0] < 3
    with pytest.raises(zerograph.ConfigError, match="'gradient_accumulation_steps' is 5, and the"):
        make(zerograph.hf.Trainer, "auto", zerograph_config={"gradient_accumulation_steps": 5})


def check_the_mixin_on_trl():
    class Trainer(zerograph.hf.TrainerMixin, trl.SFTTrainer):
        pass

    for lora in (None, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")):
        options = {"arguments": trl.SFTConfig, "data_collator": None, "peft_config": lora}
        options["settings"] = {"bf16": False, "num_train_epochs": 1}
        expected = outcome(make(trl.SFTTrainer, f"sft-{not lora}", **options))
        ours = outcome(make(Trainer, f"our-sft-{not lora}", zerograph_config=AUTO, **options))
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def check_dpo_with_lora():
    """TRL's defaults checkpoint the blocks, and take the reference from under `disable_adapter`."""

    class Trainer(zerograph.hf.TrainerMixin, trl.DPOTrainer):
        pass

    texts = [" ".join(f"w{token}" for token in row) for row in ROWS]
    columns = {"prompt": texts[:8], "chosen": texts[8:16], "rejected": texts[16:24]}
    data = datasets.Dataset.from_dict({k: [f"{t} " for t in v] for k, v in columns.items()})
    weights = []
    for kind, options in ((trl.DPOTrainer, {}), (Trainer, {"zerograph_config": AUTO})):
        torch.manual_seed(0)
        settings = {"bf16": False, "eval_strategy": "no", "load_best_model_at_end": False}
        trainer = kind(
            model=build("llama"),
            args=trl.DPOConfig(str(FOLDER / "dpo"), **ARGUMENTS | settings | {"save_steps": 99}),
            train_dataset=data,
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]),
            **options,
        )
        trainer.train()
        model = trainer.model
        weights.append(zerograph.full_state_dict(model) if options else model.state_dict())
    assert any(value.any() for name, value in weights[0].items() if "lora_B" in name)
    torch.testing.assert_close(weights[1], weights[0], atol=1e-4, rtol=1e-4)


def check_reference_and_reward_models():
    jobs.write_models(FOLDER)
    stock = jobs.make("grpo-sync", FOLDER, "grpo", use_cpu=True, max_steps=3, save_strategy="no")
    stock.train()
    mixins, options = [zerograph.hf.TrainerMixin], {"zerograph_config": {**AUTO, "optimizer": None}}
    ours = jobs.make(
        "grpo-sync", FOLDER, "grpo", mixins, options, use_cpu=True, max_steps=3, save_strategy="no"
    )
    for model in (ours.ref_model, ours.reward_funcs[1]):
        assert all(p.to_local().numel() < p.numel() for p in model.parameters() if len(p) > 1)
    ours.train()
    torch.testing.assert_close(jobs.figures(ours), jobs.figures(stock), atol=1e-4, rtol=1e-4)
    weights = zerograph.full_state_dict(ours.ref_model)
    torch.testing.assert_close(weights, stock.ref_model.state_dict(), atol=1e-4, rtol=1e-4)


def check_the_stock_trainer_names_the_remedy():
    trainer = make(transformers.Trainer, "refused")
    zerograph.compile(trainer.model, AUTO)
    with pytest.raises(zerograph.UnsupportedError, match=r"Use zerograph\.hf\.Trainer"):
        trainer.train()


def check_the_examples():
    source = FOLDER / "small"
    build("llama").save_pretrained(source)
    tokenizer().save_pretrained(source)
    dist.barrier()
    for name, written in (("trainer", "model.safetensors"), ("lora", "adapter_model.safetensors")):
        words = ["--model", source, "--out", FOLDER / name, "--steps", 2, "--backend", "eager"]
        with mock.patch.object(sys, "argv", [name, *map(str, words)]):
            runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        assert (FOLDER / name / written).exists()


if __name__ == "__main__":
    trl_head.use()
    jobs.freeze_imports()
    check_the_trainer()
    check_a_memory_limit()
    check_state_between_micro_batches()
    check_a_callback_gets_clipped_gradients()
    check_a_count_of_labels_that_fp16_cannot_hold()
    check_auto_in_a_scheduler_and_in_fp16()
    check_the_mixin_on_trl()
    check_dpo_with_lora()
    check_reference_and_reward_models()
    check_the_stock_trainer_names_the_remedy()
    check_the_examples()
    print("passed")
