"""Accelerate's own loop, beside one process: `accelerate_loop.py FOLDER`.

It runs under `zerograph run accelerate launch`. After the YAML's job it runs others, which a
`DeepSpeedPlugin` describes, and then gives Accelerate a compiled model.
"""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState

import zerograph
from tests.stacks import oracle

FOLDER = Path(sys.argv[1])


def train(accelerator, model, resume=False, save=True):
    optimizer = oracle.optimizer_of(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, oracle.RANKS, 0.8)
    loader = torch.utils.data.DataLoader(oracle.DATA, oracle.BATCH)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if resume:
        accelerator.load_state(FOLDER / "state")
        loader = accelerator.skip_first_batches(loader, 2 * oracle.MICRO_STEPS)
    losses, norms = [], []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := oracle.loss_of(model, batch))
            losses.append(accelerator.gather(loss.detach()[None]).mean())
            if accelerator.sync_gradients:
                norms.append(
                    float(accelerator.clip_grad_norm_(model.parameters(), oracle.CLIPPING))
                )
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and len(norms) == 2 and save and not resume:
            accelerator.save_state(FOLDER / "state")
    return torch.stack(losses).view(-1, oracle.MICRO_STEPS).mean(1).tolist(), norms, model


def check(start, stage, tolerance=1e-5):
    losses, norms, weights = oracle.trained()
    close = {"atol": tolerance, "rtol": tolerance, "check_dtype": False}
    for resume in (False, True):
        accelerator = start()
        *figures, engine = train(accelerator, oracle.build(), resume)
        torch.testing.assert_close(figures, [losses[2 * resume :], norms[2 * resume :]], **close)
        assert engine.zero_optimization_stage() == stage and accelerator.num_processes == 2
        state = accelerator.get_state_dict(engine)
        if accelerator.is_main_process:
            torch.testing.assert_close(state, weights, **close)
            dtypes = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
            assert {value.dtype for value in state.values()} == {
                dtypes[accelerator.mixed_precision]
            }
        AcceleratorState._reset_state(True)
    return engine


def with_plugin(stage, precision, **blocks):
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": oracle.MICRO_STEPS,
        "gradient_clipping": oracle.CLIPPING,
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
        "zerograph": {"backend": "eager"},
    }
    for name, block in blocks.items():
        config[name] = config.get(name, {}) | block
    plugin = {"hf_ds_config": config, "zero3_init_flag": False}
    return lambda: Accelerator(
        mixed_precision=precision, deepspeed_plugin=DeepSpeedPlugin(**plugin)
    )


def check_a_compiled_model():
    del os.environ["ACCELERATE_USE_DEEPSPEED"]
    config = zerograph.Config(backend="eager")
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=oracle.MICRO_STEPS)
    *figures, model = train(accelerator, zerograph.compile(oracle.build(), config), save=False)
    torch.testing.assert_close((*figures, zerograph.full_state_dict(model)), oracle.trained())
    AcceleratorState._reset_state(True)
    with pytest.raises(zerograph.UnsupportedError, match="Compile the model with precision='bf16'"):
        Accelerator(cpu=True, mixed_precision="bf16").prepare(
            zerograph.compile(oracle.build(), config)
        )
    holder = torch.nn.Sequential(model, torch.nn.Linear(6, 1))
    with pytest.raises(zerograph.UnsupportedError, match="strategy='deepspeed_stage_3'"):
        torch.nn.parallel.DistributedDataParallel(holder)


if __name__ == "__main__":
    # Accelerate runs full collections, which would go through all imported libraries.
    gc.freeze()
    with torch.compiler.set_stance("force_eager"):
        check(Accelerator, stage=3)
        del os.environ["ACCELERATE_CONFIG_DS_FIELDS"]
        offload = {"offload_optimizer": {"device": "cpu"}}
        check(with_plugin(2, "no", zero_optimization=offload), stage=2)
        check(with_plugin(2, "bf16"), stage=2, tolerance=0.03)
        fp16 = {"enabled": True, "initial_scale_power": 8}
        check(with_plugin(3, "fp16", fp16=fp16), stage=3, tolerance=0.005)
    engine = check(with_plugin(3, "no", zerograph={"memory_limit": "auto"}), stage=3)
    assert zerograph.explain(engine).memory_plan.peak
    with torch.compiler.set_stance("force_eager"):
        check_a_compiled_model()
    print("passed")
