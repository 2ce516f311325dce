"""Public data for the benchmarks."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def fashion_mnist(split: str = "train") -> tuple[Tensor, Tensor]:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017): pixels in [0, 1] of shape (N, 784), and labels.

    ``split`` is ``train`` (60,000) or ``t10k``. The files come from Debian's ``dataset-fashion-mnist``, or from the
    folder named by the FASHION_MNIST environment variable.
    """

    def read(kind: str, offset: int) -> Tensor:
        content = gzip.decompress((FASHION_MNIST / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=offset))

    return read("images-idx3", 16).view(-1, 784) / 255, read("labels-idx1", 8).long()
