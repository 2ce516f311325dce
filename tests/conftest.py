import os

import pytest
import torch
from hypothesis import settings

from rademacher_torch.estimators import memorization
from rademacher_torch.runtime import budget

os.environ["MPLBACKEND"] = "Agg"
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def short_searches(request, monkeypatch):
    """Most runs here take a blink, and the searches at their end would take two seconds."""
    if not request.node.get_closest_marker("whole_budget"):
        monkeypatch.setattr(budget, "FLOOR_FOR_THE_END", 0.0)
        monkeypatch.setattr(memorization, "LEAST_WORK_IF_WIDE", 0.0)
