"""A DeepSpeed script that knows nothing of zerograph.

cd examples
zerograph run deepspeed --num_gpus 2 deepspeed_loop.py --deepspeed_config ds.json
"""

import argparse

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import log_dist
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--local_rank", type=int, default=-1)
args = deepspeed.add_config_arguments(parser).parse_args()
deepspeed.init_distributed()

torch.manual_seed(0)
inputs = torch.randn(1024, 16)
dataset = torch.utils.data.TensorDataset(inputs, inputs @ torch.randn(16, 1))
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))

engine, _, loader, _ = deepspeed.initialize(
    args=args, model=model, model_parameters=model.parameters(), training_data=dataset
)
device = get_accelerator().device_name(args.local_rank)
for x, y in loader:
    loss = nn.functional.mse_loss(engine(x.to(device)).float(), y.to(device))
    engine.backward(loss)
    engine.step()
    if engine.was_step_applied() and engine.global_steps % 4 == 0:
        mean = loss.detach() / deepspeed.comm.get_world_size()
        deepspeed.comm.all_reduce(mean)
        log_dist(f"step {engine.global_steps}: loss {mean:.3f}, lr {engine.get_lr()[0]:.4f}", [0])
