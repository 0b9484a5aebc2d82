"""Train two pipeline stages with torch's schedules, and shard each over its data-parallel ranks.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/pipeline.py [FOLDER]

With a folder, each stage saves a checkpoint in it at the end.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

import zerograph

STAGES, MICRO_BATCHES, WIDTH, MAX_NORM = 2, 4, 16, 0.05


def build_stage(index):
    torch.manual_seed(index)
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


def draw_batch(step, replica):
    generator = torch.Generator().manual_seed(1000 * step + replica)
    inputs = torch.randn(8 * MICRO_BATCHES, WIDTH, generator=generator)
    return inputs, inputs.flip(1)


def build_schedule(model, mesh, kind=Schedule1F1B):
    """The schedule divides the gradients by the number of micro-batches."""
    device, group = next(model.parameters()).device, mesh.get_group("pp")
    stage = PipelineStage(model, group.rank(), group.size(), device, group=group)
    return kind(stage, MICRO_BATCHES, loss_fn=functional.mse_loss)


def clip_over_stages(model, max_norm, pipeline_group):
    """Clip by the norm of all stages' gradients. `gradient_clipping` would see only this one's."""
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    square = nn.utils.get_total_norm(gradients).square()
    dist.all_reduce(square, group=pipeline_group)
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, square.sqrt())


def train_step(model, optimizer, schedule, mesh, step):
    """Return the losses of this replica's micro-batches, which only the last stage has."""
    inputs, targets = (t.to(mesh.device_type) for t in draw_batch(step, mesh.get_local_rank("dp")))
    is_first, losses = mesh.get_local_rank("pp") == 0, []
    # The gradients are reduced once, and not after each micro-batch.
    with zerograph.coalesce_grad_reduction(model):
        if is_first:
            schedule.step(inputs)
        else:
            schedule.step(target=targets, losses=losses)
    clip_over_stages(model, MAX_NORM, mesh.get_group("pp"))
    optimizer.step()
    optimizer.zero_grad()
    return [loss.item() for loss in losses]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    shape = STAGES, dist.get_world_size() // STAGES
    mesh = init_device_mesh(device, shape, mesh_dim_names=("pp", "dp"))
    index, config = mesh.get_local_rank("pp"), zerograph.Config(stage=3, persistence_threshold=0)
    model = zerograph.compile(build_stage(index), config, process_group=mesh.get_group("dp"))
    optimizer, schedule = torch.optim.SGD(model.parameters(), lr=4.0), build_schedule(model, mesh)
    for step in range(10):
        losses = train_step(model, optimizer, schedule, mesh, step)
        if dist.get_rank() == dist.get_world_size() - 1:
            print(f"step {step + 1:2}  loss {sum(losses) / len(losses):.3f}", flush=True)
    if len(sys.argv) > 1:
        zerograph.save(f"{sys.argv[1]}/stage{index}", model, optimizer)
    dist.destroy_process_group()
