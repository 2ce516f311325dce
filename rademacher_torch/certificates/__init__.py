"""Certificates: from held-out examples, and from training data alone."""

from rademacher_torch.certificates.norms import certify
from rademacher_torch.certificates.rounding import certify_rounded
from rademacher_torch.certificates.two_stage import train_and_certify

__all__ = ["certify", "certify_rounded", "train_and_certify"]
