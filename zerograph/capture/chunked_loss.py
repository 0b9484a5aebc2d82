"""Has moved to `zerograph.passes.loss_op`."""

from zerograph.passes.loss_op import summed_loss

__all__ = ["summed_loss"]
