"""One network on true, partly corrupted and random labels, after Zhang et al. (2017). Writes randomisation.png.

It fits them all, so its training loss says nothing. The bounds tell the runs apart.
"""

import copy

import torch
import torch.nn.functional as F
from matplotlib import pyplot
from sklearn.datasets import load_digits
from torch import nn

from rademacher_torch import Report
from rademacher_torch.functional import generalization_report
from rademacher_torch.losses import SoftError

SHARES = (0.0, 0.1, 0.25, 0.5, 1.0)


def run(share: float) -> tuple[Report, float]:
    """The report, and the loss on a test set. The labels of all three sets are corrupted alike."""
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)  # from the UCI repository (Alpaydin and Kaynak, 1998)
    order = torch.randperm(len(digits))
    x, y = torch.tensor(pixels / 8 - 1).float()[order], torch.tensor(digits)[order]
    y = torch.where(torch.rand(len(y)) < share, torch.randint(10, y.shape), y)
    train, val, test = zip(x.split([1000, 400, 397]), y.split([1000, 400, 397]), strict=True)

    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(300):
        optimizer.zero_grad()
        F.cross_entropy(model(train[0]), train[1]).backward()
        optimizer.step()
    with torch.no_grad():
        test_loss = float(SoftError()(model(test[0]), test[1]).mean())
    return generalization_report(model, train, val, start=start), test_loss


reports, test_losses = zip(*map(run, SHARES), strict=True)
train_losses = [report.train.loss for report in reports]
figure, ax = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
ax.fill_between(SHARES, train_losses, test_losses, color="0.85", label="real gap: training loss to test loss")
for name, style in (("estimated/fitted", "s:"), ("estimated/linearized", "^--"), ("certified/holdout_loss", "o-")):
    ax.plot(SHARES, [report.bounds[name].value for report in reports], style, label=name)
ax.set(xlabel="share of labels replaced at random", ylabel="soft error", title="Same network, same training loss")
ax.legend(loc="lower right")
figure.savefig("randomisation.png", dpi=110)

for share, report, test_loss in zip(SHARES, reports, test_losses, strict=True):
    bounds = ", ".join(f"{name} {bound.value:.2f}" for name, bound in report.bounds.items() if "error" not in name)
    print(f"{share:4.0%} random: train {report.train.loss:.2f}, test {test_loss:.2f}, {bounds}")
