"""TRL's trainers with `padding_free` and `prefix_sharing`, for `trl_under_a_limit.py` to run."""

import json

import datasets
import torch
import trl

import zerograph
from tests.hf.test_transformers import tokens
from tests.stacks import hugging_face, jobs

ROWS = 16


def texts(key, shortest, spread):
    rows = (tokens(key, row, length=shortest + (row + key) % spread)[0] for row in range(ROWS))
    return [" ".join(f"w{max(3, token)}" for token in row.tolist()) + " " for row in rows]


def count(ids, mask):
    """Return a batch's positions, its real tokens, and those with distinct prefixes."""
    rows = [list(zip(*row, strict=True)) for row in zip(ids.tolist(), mask.tolist(), strict=True)]
    real = [tuple(row[: at + 1]) for row in rows for at in range(len(row)) if row[at][1]]
    return ids.numel(), len(real), len(set(real))


class Counting:
    """Compares each step's batch with the tokens that the model and its reference computed."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if ids is None:
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        self.counts.append(count(ids, mask))
        given, _, distinct = self.counts[-1]
        for each in (model, getattr(self, "ref_model", None)):
            if each is not None and self.is_deepspeed_enabled:
                found = zerograph.explain(each).tokens
                assert found == {"given": given, "computed": distinct, "causes": []}, found
        return loss


def train(job, folder, **settings):
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    settings |= {"save_strategy": "no", "max_steps": 3, "learning_rate": 0.02}
    data, options = {"prompt": texts(0, 4, 7)}, {}
    if job == "dpo":
        data |= {"chosen": texts(1, 2, 5), "rejected": texts(2, 1, 6)}
    elif job == "grpo":
        # The bias makes the completions end at different lengths.
        ending = {"sequence_bias": [[[jobs.tokenizer().eos_token_id], 3.0]]}
        settings |= {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
        settings["generation_kwargs"] = ending
        options["reward_funcs"] = [jobs.even_words, str(folder / "reward")]
    else:
        data["completion"] = texts(1, 2, 5)
        # One width halves the compilations. The other two jobs have changing widths.
        settings["pad_to_multiple_of"] = 20
    if job == "kto":
        data["label"] = [row % 3 == 0 for row in range(ROWS)]
    # transformers would download the hub's kernels.
    settings["model_init_kwargs"] = {"use_kernels": False}
    args = getattr(trl, f"{job.upper()}Config")(str(folder / job), **jobs.ARGUMENTS | settings)
    kind = getattr(trl, f"{job.upper()}Trainer")
    trainer = type(kind.__name__, (Counting, kind), {"counts": []})(
        model=str(folder / "base"),
        args=args,
        train_dataset=datasets.Dataset.from_dict(data),
        processing_class=jobs.tokenizer(),
        **options,
    )
    assert args.gradient_checkpointing and args.device.type == "cuda"
    trainer.train()
    hugging_face.forget_deepspeed()
    return trainer


def check(job, folder):
    expected = jobs.figures(train(job, folder))
    config = json.loads((folder / "ds.json").read_text())
    config["zerograph"] = {"backend": "eager", "padding_free": True, "prefix_sharing": True}
    trainer = train(job, folder, deepspeed=config)
    assert trainer.is_deepspeed_enabled and (job == "sft" or trainer.ref_model is not None)
    given, real, distinct = map(sum, zip(*trainer.counts, strict=True))
    assert real < 0.95 * given and (job in ("sft", "kto") or distinct < 0.8 * real), trainer.counts
    assert max(expected["grad_norm"]) > 0.01
    torch.testing.assert_close(jobs.figures(trainer), expected, rtol=2e-4, atol=2e-5)
