import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
NEEDS_STAND_IN = pytest.mark.skipif(
    not torch.__version__.startswith("2.13") or torch.accelerator.is_available(),
    reason="the stand-in device needs torch 2.13 and no real accelerator",
)
NEEDS_ACCELERATOR = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a real accelerator")


@pytest.mark.parametrize(
    ("cases", "device"),
    [
        pytest.param("same_numbers", "stand-in", marks=NEEDS_STAND_IN),
        pytest.param("same_numbers", "stand-in without float64", marks=NEEDS_STAND_IN),
        pytest.param("resources", "stand-in", marks=NEEDS_STAND_IN),
        pytest.param("same_numbers", "real", marks=NEEDS_ACCELERATOR),
    ],
)
def test_on_a_device(cases, device):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-o",
        "addopts=--import-mode=importlib",
        f"tests/devices/{cases}.py",
    ]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"DEVICE": device}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
