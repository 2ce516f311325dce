"""Certify a linear probe on a frozen encoder, from its training data alone."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rademacher_torch.functional import certify, certify_rounded


def stripes(count: int) -> tuple[Tensor, Tensor]:
    """Noisy 12 x 12 images of horizontal (0) or vertical (1) stripes, in any phase."""
    labels = torch.randint(2, (count,))
    waves = torch.sin(1.5 * torch.arange(12) + 2 * torch.pi * torch.rand(count, 1))
    images = torch.where(labels.view(-1, 1, 1) == 0, waves[:, :, None], waves[:, None, :])
    return (images + 1.5 * torch.randn(count, 12, 12))[:, None], labels


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.01)
    for rows in torch.randperm(len(images)).split(64) * 3:
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()


@torch.no_grad()
def error_rate(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return float((model(images).argmax(1) != labels).float().mean())


def main() -> None:
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    train(nn.Sequential(encoder, nn.Linear(16, 2)), *stripes(1000))  # pretraining, on other examples

    # eval() matters: in training mode BatchNorm would learn from the probe's examples, frozen or not.
    probe = nn.Sequential(encoder.requires_grad_(False).eval(), nn.Linear(16, 2))
    start = copy.deepcopy(probe.state_dict())
    data, unseen = stripes(4000), stripes(4000)
    train(probe, *data)

    print(certify(probe, data, start=start, start_independent=True))
    print(f"Error rate of the probe on unseen examples: {error_rate(probe, *unseen):.4f}\n")

    rounded = certify_rounded(probe, data, start=start, start_independent=True, steps=200)
    print(rounded)
    print(f"Error rate of the rounded probe on unseen examples: {error_rate(rounded.model, *unseen):.4f}")


if __name__ == "__main__":
    main()
