"""Certificates on Fashion-MNIST after ordinary training: python -m benchmarks.certificates [--epochs 5] [--seed 0]"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.datasets import fashion_mnist
from rademacher_torch.functional import certify, certify_rounded, train_and_certify
from rademacher_torch.losses import ZeroOne
from rademacher_torch.results import Bound

FOOTWEAR = torch.tensor([5, 7, 9])
BATCH_SIZE = 128


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))


def cnn(width: int = 16) -> nn.Sequential:
    blocks = [(nn.Conv2d(a, b, 3, stride=2), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((1, width), (width, 32))]
    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *blocks[0], *blocks[1], nn.Flatten(), nn.Linear(1152, 10))


def train(build: Callable[[], nn.Module], x: Tensor, y: Tensor, epochs: int, seed: int) -> tuple[nn.Module, dict]:
    torch.manual_seed(seed)
    model = build()
    start = copy.deepcopy(model.state_dict())
    fit(model, x, y, epochs)
    return model.eval(), start


def fit(model: nn.Module, x: Tensor, y: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH_SIZE):
            logits = model(x[rows])
            if logits.shape[1] == 1:
                loss = F.binary_cross_entropy_with_logits(logits[:, 0], y[rows].float())
            else:
                loss = F.cross_entropy(logits, y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@torch.no_grad()
def error_rate(model: nn.Module, x: Tensor, y: Tensor) -> float:
    return float(ZeroOne()(torch.cat([model(batch) for batch in x.split(BATCH_SIZE)]), y).mean())


def report(name: str, model: nn.Module, run: Callable[[], Bound], test: tuple[Tensor, Tensor]) -> None:
    began = time.process_time()
    bound = run()
    seconds = time.process_time() - began
    errors = f"{error_rate(getattr(bound, 'model', model), *test):.4f} | {error_rate(model, *test):.4f}"
    print(f"| {name} | {bound.value:.4f} | {errors} | {bound.details.get('bits', '')} | {seconds:.1f} |", flush=True)


def time_probe(x: Tensor, y: Tensor, width: int) -> None:
    """The cost of certify on a frozen convolutional trunk, in forward passes. It does not depend on training."""
    model = cnn(width).eval()
    model[:-1].requires_grad_(False)
    start = copy.deepcopy(model.state_dict())
    model[-1].reset_parameters()
    began = time.process_time()
    error_rate(model, x, y)
    halfway = time.process_time()
    certify(model, (x, y), start=start, start_independent=True)
    forward, certificate = halfway - began, time.process_time() - halfway
    print(f"Head on a frozen CNN of width {width}: one forward pass {forward:.1f} s, certify {certificate:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["norms", "rounded"])
    options = parser.parse_args()
    (x, y), (test_x, test_y) = fashion_mnist("train"), fashion_mnist("t10k")
    print("| model, method | bound | test error, certified model | test error, original | bits | CPU seconds |")
    print("|---|---|---|---|---|---|")
    if options.only != "rounded":
        footwear, test = torch.isin(y, FOOTWEAR).long(), (test_x, torch.isin(test_y, FOOTWEAR).long())
        for name, logits in (("one logit", 1), ("two logits", 2)):
            model, _ = train(partial(nn.Linear, 784, logits), x, footwear, options.epochs, options.seed)
            for method in ("rademacher", "best"):
                run = partial(certify, model, (x, footwear), method=method)
                report(f"footwear, {name}, {method}", model, run, test)
    models = {"linear": partial(nn.Linear, 784, 10), "784-32-10": partial(mlp, 32), "784-128-10": partial(mlp, 128)}
    for name, build in (models | {"CNN with BatchNorm": cnn}).items():
        if options.only == "norms" and name not in models:
            continue
        model, start = train(build, x, y, options.epochs, options.seed)
        if options.only != "rounded" and name in models:
            report(f"{name}, best", model, partial(certify, model, (x, y)), (test_x, test_y))
        if options.only != "norms":
            run = partial(certify_rounded, model, (x, y), start=start, start_independent=True)
            report(f"{name}, rounded", model, run, (test_x, test_y))
    if options.only != "norms":
        torch.manual_seed(options.seed)
        model = mlp(128)
        run = partial(train_and_certify, model, (x, y), lambda net, part: fit(net, *part, options.epochs))
        report("784-128-10, train_and_certify", model, run, (test_x, test_y))
    if options.only != "rounded":
        for width in (16, 256):
            time_probe(x, y, width)


if __name__ == "__main__":
    main()
