"""Trainers whose ranks split sequences in pairs: `sequence_groups.py FOLDER GROUPS CASE ...`.

Each is compared with the stock trainer in one plain process, which takes all groups' batches of
a step at once. With the flag `--plain`, this script is that process, and saves its results.
"""

import sys
from pathlib import Path
from unittest import mock

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
import trl

import zerograph
from tests.hf.test_transformers import DECODER, tokens
from tests.stacks import jobs
from tests.standins import trl_head
from zerograph.tokens.sequence_group import SequenceGroup

ROWS = [tokens(row, length=6 + row % 4)[0].tolist() for row in range(24)]
# Some rows have labels on the second rank alone.
LABELLED = [
    {"input_ids": row, "labels": [-100] * 5 + row[5:] if at < 18 else row}
    for at, row in enumerate(ROWS)
]
ARGUMENTS = jobs.ARGUMENTS | {
    "optim": "sgd",
    "max_grad_norm": 100.0,
    "max_steps": -1,
    "num_train_epochs": 2,
    "save_steps": 1,
    "include_num_input_tokens_seen": "non_padding",
    "per_device_eval_batch_size": 2,
}
FIGURES = "loss", "grad_norm", "epoch", "num_input_tokens_seen", "num_tokens"
CONFIG = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 3},
    "zerograph": {"backend": "eager"},
}
SPLIT = {"sequence_parallel_size": 2}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"input_ids": row[:6], "labels": row[:6]} for row in ROWS)


def build(case):
    torch.manual_seed(0)
    if "experts" in case:
        sizes = {"num_local_experts": 2, "intermediate_size": 24, "router_aux_loss_coef": 0.0}
        config = transformers.MixtralConfig(**DECODER | sizes, output_router_logits=True)
        return transformers.MixtralForCausalLM(config)
    # A window that is shorter than a rank's slice and the next shows whether masks are whole.
    config = transformers.MistralConfig(**DECODER, sliding_window=4)
    return transformers.MistralForCausalLM(config)


def make(case, groups=1, config=None):
    """Build a case's trainer. Without a config, it is the plain one for so many groups."""
    kind, arguments = transformers.Trainer, transformers.TrainingArguments
    # With one group, a step ends between the two batches that its ranks have loaded.
    settings, data = ARGUMENTS | {"gradient_accumulation_steps": 4 - groups}, LABELLED
    collator = transformers.DataCollatorForSeq2Seq(
        jobs.tokenizer(), padding="max_length", max_length=9
    )
    options = {"data_collator": collator}
    if "sft" in case:
        kind, arguments, options = trl.SFTTrainer, trl.SFTConfig, {}
        data = datasets.Dataset.from_dict({"input_ids": ROWS})
    if "dpo" in case:
        kind, arguments, options = trl.DPOTrainer, trl.DPOConfig, {"ref_model": build(case)}
        texts = jobs.TEXTS
        data = {"prompt": texts[:12], "chosen": texts[12:24], "rejected": texts[24:36]}
        data = datasets.Dataset.from_dict(data)
    if "lora" in case:
        options["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    if "stream" in case:
        settings["max_steps"] = 3
    if config is None:
        settings |= {"use_cpu": True, "save_strategy": "no"}
        settings["per_device_train_batch_size"] *= groups
        settings["per_device_eval_batch_size"] *= groups
    elif case.startswith("mixin"):
        kind = type(kind.__name__, (zerograph.hf.TrainerMixin, kind), {})
        settings["use_cpu"], options["zerograph_config"] = True, config
    else:
        settings["deepspeed"] = config
        if case.startswith("accelerate"):
            sizes = {"sp_size": 2, "dp_shard_size": groups}
            settings["parallelism_config"] = accelerate.ParallelismConfig(**sizes)
    if case.startswith("accelerate"):
        # The Trainer then takes the mean of each micro-batch's mean, so the groups' come in turn.
        settings["average_tokens_across_devices"] = False
        if config is None:
            settings["per_device_train_batch_size"] = settings["per_device_eval_batch_size"] = 2
            settings["gradient_accumulation_steps"] *= groups
    trainer = kind(
        model=build(case),
        args=arguments(str(FOLDER / case), **settings),
        train_dataset=Stream() if "stream" in case else data,
        eval_dataset=data[:8] if isinstance(data, list) else data.select(range(8)),
        processing_class=jobs.tokenizer(),
        **options,
    )
    if case.startswith("accelerate"):
        trainer.model_accepts_loss_kwargs = False
    return trainer


def outcome(trainer, resume=None):
    trainer.train(resume)
    figures = {
        name: [float(log[name]) for log in trainer.state.log_history if name in log]
        for name in FIGURES
    }
    figures["eval_loss"] = trainer.evaluate()["eval_loss"]
    if type(trainer).__name__ == "Trainer":
        predicted = trainer.predict(LABELLED[:7], ["aux_loss", "router_logits", "past_key_values"])
        figures["flos"] = trainer.state.total_flos / 1e6
        figures["logits"], figures["labels"] = map(torch.tensor, predicted[:2])
    return figures


def check(case, groups):
    config = CONFIG | {"zero_optimization": {"stage": 2 if "stage2" in case else 3}}
    if "limit" in case:
        config["zerograph"] = {**CONFIG["zerograph"], "memory_limit": "auto"}
    # Beside Accelerate's size, the key must not split the batch a second time.
    config |= SPLIT if not case.startswith("accelerate") or "key" in case else {}
    if case.startswith("stock"):
        with pytest.raises(zerograph.ConfigError, match=r"ParallelismConfig\(sp_size=2"):
            make(case, groups, config).train()
        forget_deepspeed()
        return
    expected = torch.load(FOLDER / f"{case}.pt")
    resumes = [None, str(FOLDER / case / "checkpoint-1")][: 1 + ("resume" in case)]
    for resume in resumes:
        trainer = make(case, groups, config)
        exchange = SequenceGroup.all_to_all
        with mock.patch.object(
            SequenceGroup, "all_to_all", autospec=True, side_effect=exchange
        ) as spy:
            figures = outcome(trainer, resume)
        found = figures, zerograph.full_state_dict(trainer.model)
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
        # Only a captured block makes this exchange.
        assert "eager" in case or "tokens to heads" in {call.args[1] for call in spy.call_args_list}
        forget_deepspeed()


if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if not word.startswith("--")]
    FOLDER, GROUPS, CASES = Path(words[0]), int(words[1]), words[2:]
    trl_head.use()
    jobs.freeze_imports()
    if "--plain" not in sys.argv:
        import deepspeed

        from tests.stacks.hugging_face import forget_deepspeed

        deepspeed.init_distributed()
    for name in CASES:
        if "--plain" in sys.argv:
            plain = make(name, GROUPS)
            torch.save((outcome(plain), plain.model.state_dict()), FOLDER / f"{name}.pt")
        else:
            with torch.compiler.set_stance("force_eager" if "eager" in name else "default"):
                check(name, GROUPS)
        print(f"passed {name}", flush=True)
