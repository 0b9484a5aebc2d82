"""TRL's trainers under a `memory_limit`, on `cuda` ranks: `trl_under_a_limit.py FOLDER JOB ...`.

That is under `zerograph run`, with TRL's GPU branch and its default of gradient checkpointing.
A job such as `dpo-tokens` is one of `trl_with_fewer_tokens.py`, which shares this slow launch.
"""

import json
import os
import sys
import warnings
from pathlib import Path

from tests.gpu.spawned import become_cuda_rank
from tests.overhead import on_one_stack_chunk

KIB, LENGTH = 2**10, 64
# Each is between the job's leanest plan and what it takes without recomputation.
LIMITS = {"sft": 7000 * KIB, "dpo": 14000 * KIB, "grpo": 4500 * KIB, "distillation": 5000 * KIB}


def write_model(folder, name, seed):
    import torch
    import transformers

    from tests.hf.test_transformers import DECODER
    from tests.stacks import jobs

    torch.manual_seed(seed)
    sizes = {"num_hidden_layers": 6, "intermediate_size": 256, "use_cache": True}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | sizes))
    model.save_pretrained(folder / name)
    jobs.tokenizer().save_pretrained(folder / name)


def train(job, folder, **settings):
    """Return the trainer, and the peak of each of its steps."""
    import datasets
    import torch
    import transformers
    import trl

    from tests.hf.test_transformers import tokens
    from tests.stacks import hugging_face, jobs

    def texts(key, length):
        # Only the prompts' lengths vary, since TRL's head takes memory for each labelled token.
        lengths = (length - row % 5 * (key == 0) for row in range(16))
        rows = (tokens(key, row, length=n)[0].tolist() for row, n in enumerate(lengths))
        return [" ".join(f"w{max(3, token)}" for token in row) + " " for row in rows]

    peaks = []

    class Peaks(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            torch.cuda.reset_peak_memory_stats()

        def on_step_end(self, *_, **__):
            peaks.append(torch.cuda.max_memory_allocated())

    # transformers would download the hub's kernels.
    loading = {"use_kernels": False}
    settings |= {"save_strategy": "no", "gradient_accumulation_steps": 1, "learning_rate": 0.02}
    data, options = {"prompt": texts(0, LENGTH)}, {}
    if job == "sft":
        data["completion"] = texts(1, 8)
    elif job == "dpo":
        data |= {"chosen": texts(1, 8), "rejected": texts(2, 8)}
    else:
        settings["max_completion_length"] = 2
    if job == "grpo":
        settings |= {"num_generations": 2, "beta": 0.1}
        options["reward_funcs"] = jobs.even_words
    if job == "distillation":
        settings["teacher_model_init_kwargs"] = dict(loading)
        options["teacher_model"] = str(folder / "teacher")
    name = job.title() if job == "distillation" else job.upper()
    args = getattr(trl, f"{name}Config")(
        str(folder / job), **jobs.ARGUMENTS | settings, model_init_kwargs=loading
    )
    trainer = getattr(trl, f"{name}Trainer")(
        model=str(folder / "student"),
        args=args,
        train_dataset=datasets.Dataset.from_dict(data),
        processing_class=jobs.tokenizer(),
        callbacks=[Peaks()],
        **options,
    )
    assert args.gradient_checkpointing and args.device.type == "cuda"
    trainer.train()
    hugging_face.forget_deepspeed()
    return trainer, peaks


def check(job, folder):
    import gc

    import torch

    import zerograph
    from tests.stacks import jobs

    expected = jobs.figures(train(job, folder)[0])
    gc.collect()
    before, config = torch.cuda.memory_allocated(), json.loads((folder / "ds.json").read_text())
    config["zerograph"] = {"backend": "eager", "memory_limit": before + LIMITS[job]}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*memory_limit")
        trainer, peaks = train(job, folder, deepspeed=config)
    shares = [(peak - before) / LIMITS[job] for peak in peaks]
    levels = zerograph.explain(trainer.deepspeed).to_dict()["plan"]["blocks_save"]
    assert max(shares) <= 1 and min(shares[2:]) >= 0.85, (job, shares, levels)
    for teacher in getattr(trainer, "teacher_models", {}).values():
        assert all(parameter.grad is None for parameter in teacher.parameters())
    assert len(levels) == 6 and set(levels.values()) not in ({"input"}, {"everything"}), levels
    torch.testing.assert_close(jobs.figures(trainer), expected, rtol=2e-3, atol=2e-4)


def main(folder, names):
    import deepspeed
    import torch

    from tests import hostcuda
    from tests.gpu.test_quantized import import_libraries

    import_libraries()
    from tests.stacks import jobs, trl_with_fewer_tokens
    from tests.standins import trl_head

    if hostcuda.library is not None:
        trl_head.use()
    jobs.freeze_imports()
    deepspeed.init_distributed()
    if torch.distributed.get_rank() == 0:
        write_model(folder, "student", seed=0)
        write_model(folder, "teacher", seed=1)
    jobs.write_models(folder)
    for name in names:
        job, _, variant = name.partition("-")
        (trl_with_fewer_tokens.check if variant else check)(job, folder)
    print("passed", flush=True)


if __name__ == "__main__":
    # The host-memory device has to be there before torch is imported.
    become_cuda_rank(os.environ["RANK"])
    folder, *names = (word for word in sys.argv[1:] if not word.startswith("--"))
    on_one_stack_chunk(main, Path(folder), names)
