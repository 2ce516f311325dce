"""``lightning.pytorch`` and ``pytorch_lightning`` each have their own classes, and a Trainer knows only its own."""

from typing import TYPE_CHECKING

import pytorch_lightning
from lightning import pytorch as lightning_pytorch

__all__ = ["CHECKPOINTS", "TENSORBOARD_LOGGERS", "Callback", "EarlyStopping"]

TENSORBOARD_LOGGERS = (lightning_pytorch.loggers.TensorBoardLogger, pytorch_lightning.loggers.TensorBoardLogger)
CHECKPOINTS = (lightning_pytorch.callbacks.Checkpoint, pytorch_lightning.callbacks.Checkpoint)

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Callback, EarlyStopping
else:

    class Callback(lightning_pytorch.Callback, pytorch_lightning.Callback):
        pass

    class EarlyStopping(lightning_pytorch.callbacks.EarlyStopping, pytorch_lightning.callbacks.EarlyStopping):
        def __init__(self, monitor: str, strict: bool) -> None:
            # The first would hand on to the second without its arguments.
            pytorch_lightning.callbacks.EarlyStopping.__init__(self, monitor, strict=strict)
