"""Runs the speed benchmarks: ``python -m benchmarks [PART ...]``. Times are processor seconds on one thread."""

import sys

import torch

from benchmarks import fitter, growth, overhead, throughput

PARTS = {
    "adam": fitter.against_adam,
    "convergence": fitter.convergence,
    "trunk": fitter.frozen_trunk,
    "batches": throughput.batches,
    "exact": throughput.exact,
    "networks": overhead.real_networks,
    "tenth": overhead.a_tenth,
    "frequent": overhead.frequent_checks,
    "memorization": overhead.memorization,
    "informative": overhead.informative,
    "growth": growth.entry_points,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown parts {sorted(unknown)}. Choose from {list(PARTS)}.")
    torch.set_num_threads(1)
    for name in sys.argv[1:] or PARTS:
        print(f"\n## {name}\n", flush=True)
        PARTS[name]()
