"""Every entry point on a small and a large input, to show how its time grows."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import rademacher_torch as rt
from benchmarks.fitter import timed
from benchmarks.study.tables import table
from benchmarks.workloads import mlp
from rademacher_torch import functional

SIZES = (4_000, 64_000)
FEATURES = 50
BATCH_SIZE = 100


def calls(n: int) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    x = torch.randn(2 * n, FEATURES)
    y = (x[:, :4] + torch.randn(2 * n, 4)).argmax(1)
    train = (x[:n], y[:n])
    val = (x[n:], y[n:])
    model = mlp(FEATURES, 64, 4)
    start = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(model.parameters())
    monitor = rt.Monitor(model, optimizer, checks=2)

    def batches(pair: tuple[Tensor, Tensor]) -> list[tuple[Tensor, Tensor]]:
        return list(zip(*(column.split(BATCH_SIZE) for column in pair), strict=True))

    def epoch(watch: Callable = iter) -> None:
        for inputs, labels in watch(batches(train)):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    def metric(function_class: object) -> object:
        measuring = rt.RademacherComplexity(function_class)
        for batch in batches(val):
            measuring.update(*batch)
        return measuring.compute()

    known = {"start": start, "start_independent": True}
    ball = rt.ModelClass.around(model, start)
    return {
        "an epoch of training, for comparison": epoch,
        "the same through `Monitor.watch`": lambda: epoch(monitor.watch),
        "`Monitor.check`": lambda: monitor.check(batches(val)),
        "`Monitor.finish`": monitor.finish,
        "`Monitor.test`": lambda: monitor.test(batches((-val[0], val[1]))),
        "the metric, `OptimizerClass`": lambda: metric(rt.OptimizerClass(model, optimizer)),
        "the metric, `LinearizedClass`": lambda: metric(rt.LinearizedClass(model, start)),
        "`rademacher_complexity`, `LinearClass`": lambda: functional.rademacher_complexity(rt.LinearClass(1), x[:n]),
        "`rademacher_complexity`, a ball": lambda: functional.rademacher_complexity(ball, *train),
        "`complexity_curve`, a ball": lambda: functional.complexity_curve(ball, *train, progress=False),
        "`generalization_report`": lambda: functional.generalization_report(model, train, val, start=start),
        "`certify`": lambda: functional.certify(model, train),
        "`certify_rounded`": lambda: functional.certify_rounded(model, train, progress=False, **known),
    }


def entry_points() -> None:
    calls(BATCH_SIZE)["an epoch of training, for comparison"]()  # imports
    small, large = ({name: timed(call)[1] for name, call in calls(n).items()} for n in SIZES)
    lines = [[name, f"{small[name]:.2f}", f"{large[name]:.2f}", f"{large[name] / small[name]:.1f}x"] for name in small]
    print(table(["call", *(f"{n:,} examples, s" for n in SIZES), "growth"], lines))
