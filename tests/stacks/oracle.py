"""A small job, and its run in one plain process, for the scripts with loops of their own."""

import torch

from tests.models import Stack
from tests.world import data

STEPS, MICRO_STEPS, RANKS, BATCH, CLIPPING = 4, 2, 2, 3, 0.3
DATA = data(0, shape=(STEPS * MICRO_STEPS * RANKS * BATCH, 6))


def build():
    torch.manual_seed(0)
    return Stack()


def loss_of(model, batch):
    return model(batch).float().square().mean()


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=0.1)


def trained():
    """Return each step's loss and gradient norm, and the weights."""
    model, losses, norms = build(), [], []
    optimizer = optimizer_of(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    for batch in DATA.chunk(STEPS):
        (loss := loss_of(model, batch)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING).item())
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert max(norms) > CLIPPING
    return losses, norms, model.state_dict()
