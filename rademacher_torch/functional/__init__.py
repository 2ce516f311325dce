"""The library as functions, for custom loops. Importing it does not import Lightning."""

from rademacher_torch.bounds import finite_class_bound, generalization_bound, holdout_bound
from rademacher_torch.certificates import certify, certify_rounded, train_and_certify
from rademacher_torch.functional.complexity import expected_complexity, rademacher_complexity
from rademacher_torch.functional.curve import complexity_curve
from rademacher_torch.functional.report import generalization_report
from rademacher_torch.reporting.report import Report
from rademacher_torch.results import Bound, Curve, Estimate
from rademacher_torch.runtime.weights import weights_checksum

__all__ = [
    "Bound",
    "Curve",
    "Estimate",
    "Report",
    "certify",
    "certify_rounded",
    "complexity_curve",
    "expected_complexity",
    "finite_class_bound",
    "generalization_bound",
    "generalization_report",
    "holdout_bound",
    "rademacher_complexity",
    "train_and_certify",
    "weights_checksum",
]
