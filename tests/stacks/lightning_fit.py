"""Lightning's `DeepSpeedStrategy`, beside one process: `lightning_fit.py FOLDER`.

It needs a `cuda` device. The two ranks share one, so each is a node of its own.
"""

import gc
import os
import sys
from pathlib import Path

import deepspeed
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

import zerograph
from tests.stacks import oracle

FOLDER = Path(sys.argv[1])


class Task(lightning.LightningModule):
    def __init__(self, width=6):
        super().__init__()
        self.save_hyperparameters()
        self.stack, self.losses = None, []

    def configure_model(self):
        if self.stack is None:
            self.stack = oracle.build()

    def forward(self, batch):
        return deepspeed.checkpointing.checkpoint(self.stack, batch)

    def training_step(self, batch):
        loss = oracle.loss_of(self, batch)
        self.losses.append(loss.detach())
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("validation", self.all_gather(oracle.loss_of(self, batch)).mean())

    def configure_optimizers(self):
        optimizer = oracle.optimizer_of(self)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def train_dataloader(self):
        """Each epoch has half of the data."""
        return loader_of(oracle.DATA.chunk(2)[self.current_epoch])


def loader_of(rows):
    sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
    return torch.utils.data.DataLoader(rows, oracle.BATCH, sampler=sampler)


def check(stage, strategy):
    losses, _, weights = oracle.trained()
    folder = FOLDER / str(stage)
    for resume in (None, folder / "epoch=0-step=2.ckpt"):
        trainer = lightning.Trainer(
            accelerator="cuda",
            devices=1,
            num_nodes=oracle.RANKS,
            strategy=strategy(),
            max_epochs=2,
            reload_dataloaders_every_n_epochs=1,
            accumulate_grad_batches=oracle.MICRO_STEPS,
            gradient_clip_val=oracle.CLIPPING,
            callbacks=ModelCheckpoint(folder, save_top_k=-1),
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(task := Task(), ckpt_path=resume)
        dist.all_reduce(seen := torch.stack(task.losses) / oracle.RANKS)
        seen = seen.view(-1, oracle.MICRO_STEPS).mean(1).tolist()
        torch.testing.assert_close(seen, losses[2 * bool(resume) :], atol=1e-5, rtol=1e-5)
        assert trainer.strategy.model.zero_optimization_stage() == stage
    (reference := oracle.build()).load_state_dict(weights)
    (result,) = trainer.validate(task, loader_of(oracle.DATA), verbose=False)
    assert abs(result["validation"] - oracle.loss_of(reference, oracle.DATA)) < 1e-5
    if dist.get_rank() == 0:
        last = folder / "epoch=1-step=4.ckpt"
        convert_zero_checkpoint_to_fp32_state_dict(last, folder / "whole.ckpt")
        exported = Task.load_from_checkpoint(folder / "whole.ckpt", map_location="cpu")
        torch.testing.assert_close(exported.stack.state_dict(), weights)
    dist.barrier()
    return task


if __name__ == "__main__":
    # The memory limit runs full collections, which would go through all imported libraries.
    gc.freeze()
    os.environ["GROUP_RANK"] = os.environ["RANK"]
    with torch.compiler.set_stance("force_eager"):
        check(2, lambda: "deepspeed_stage_2")
    config = {"zero_optimization": {"stage": 3}, "zero_allow_untested_optimizer": True}
    config["zerograph"] = {"backend": "eager", "memory_limit": "1GiB", "persistence_threshold": 0}
    task = check(3, lambda: DeepSpeedStrategy(config=dict(config)))
    assert zerograph.explain(task).memory_plan.peak
    print("passed")
