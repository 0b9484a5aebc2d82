"""TRL's SFT as a GPU job runs it, beside DDP: `sft_on_cuda.py FOLDER BACKEND`.

That is under `zerograph run` and in bf16, with padded batches, flash attention, gradient
checkpointing and TRL's GPU branch.
"""

import json
import logging
import os
import re
import sys
from pathlib import Path

from tests.gpu.spawned import become_cuda_rank
from tests.overhead import on_one_stack_chunk

COMPILING = re.compile("Compiling the forward of '(.*?)'")


def train(folder, **settings):
    from tests.stacks import hugging_face, jobs
    from tests.standins import flash_attention

    settings |= {"bf16": True, "save_strategy": "no", "max_steps": 3, "learning_rate": 0.05}
    # transformers would download the hub's kernels.
    settings["model_init_kwargs"] = {"use_kernels": False}
    trainer = jobs.make("sft", folder, "sft", model="deep", **settings)
    assert trainer.args.gradient_checkpointing and trainer.args.device.type == "cuda"
    flash_attention.use(trainer.model)
    flash_attention.calls.clear()
    trainer.train()
    hugging_face.forget_deepspeed()
    return trainer, jobs.figures(trainer), flash_attention.calls["forward"]


def main(folder, backend):
    import deepspeed
    import torch

    import zerograph
    from tests import hostcuda
    from tests.gpu.test_quantized import import_libraries

    import_libraries()
    from tests.stacks import jobs
    from tests.standins import trl_head

    if hostcuda.library is not None:
        trl_head.use()
    jobs.freeze_imports()
    deepspeed.init_distributed()
    jobs.write_models(folder)
    _, expected, plain_calls = train(folder)
    config = json.loads((folder / "ds.json").read_text())
    config["zerograph"] = {"backend": backend}
    compiled, handler = [], logging.Handler()
    handler.emit = lambda record: compiled.extend(COMPILING.findall(record.getMessage()))
    logging.getLogger("zerograph").addHandler(handler)
    logging.getLogger("zerograph").setLevel("DEBUG")
    trainer, found, calls = train(folder, deepspeed=config)

    # DDP keeps fp32 weights under autocast, so the two round differently.
    torch.testing.assert_close(found["loss"], expected["loss"], rtol=2e-3, atol=0)
    torch.testing.assert_close(found["grad_norm"], expected["grad_norm"], rtol=2e-2, atol=0)
    assert calls == plain_calls > 0
    summary = zerograph.explain(trainer.deepspeed).summary()
    assert f"Stage 3 on 2 ranks, bf16, {backend}" in summary and "over NCCL" in summary
    # The first block is compiled again for new lengths, and for a batch without padding.
    assert {name for name in compiled if "layers" in name} == {"model.layers.0"}
    graphs = [line for line in summary.splitlines() if line.startswith("backward")]
    assert "over 6 graphs" in graphs[0], "the embedding, the four blocks and the norm have one each"
    if hostcuda.library is not None:
        hostcuda.device.assert_no_race()
    print("passed", flush=True)


if __name__ == "__main__":
    # The host-memory device has to be there before torch is imported.
    become_cuda_rank(os.environ["RANK"])
    on_one_stack_chunk(main, Path(sys.argv[-2]), sys.argv[-1])
