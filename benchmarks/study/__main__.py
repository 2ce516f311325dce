"""Runs the study: ``python -m benchmarks.study``."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.study import tables
from benchmarks.study.forecast import Outcome, check_forecast
from benchmarks.study.measuring import Row, measure
from benchmarks.study.plan import FAMILIES, RECIPES
from benchmarks.study.stress import STRESS
from benchmarks.study.training import checkpoints


def main() -> None:
    parser = argparse.ArgumentParser(description="Sets the linearized estimate against the true gap of small models.")
    parser.add_argument("--cache", type=Path, help="a folder in which to keep the checkpoints between runs")
    parser.add_argument("--json", type=Path, help="a file for every checkpoint's figures")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # long memorisation runs would crawl

    rows: list[Row] = []
    outcomes: list[Outcome] = []
    for family in FAMILIES:
        print(family.name, file=sys.stderr)
        rows += [measure(point) for recipe in RECIPES for point in checkpoints(family, recipe, options.cache)]
        outcomes += check_forecast(family, options.cache)
    print("stress runs", file=sys.stderr)
    stressed = [
        measure(point)
        for family, recipe, epochs in STRESS
        for point in checkpoints(family, recipe, options.cache, epochs)
    ]
    if options.json:
        parts = {"checkpoints": rows, "stress": stressed, "forecasts": outcomes}
        options.json.write_text(json.dumps({name: [asdict(each) for each in part] for name, part in parts.items()}))

    print("A ratio is estimate / gap. A miss is a bound below the test loss, before the validation guard.")
    sections = {
        "By family": tables.by_family(rows),
        "By size of the gap": tables.by_gap(rows),
        "Kendall's tau with the gap": tables.rankings(rows),
        "Stress runs": tables.stress(stressed),
        "examples_needed, median (range) over the families": tables.forecasts(outcomes),
    }
    for title, table in sections.items():
        print(f"\n{title}\n\n{table}")
    print(f"\n{time.process_time() / 60:.1f} CPU minutes, torch {torch.__version__}")


if __name__ == "__main__":
    main()
