"""Certificates on the error rate from training data alone."""

from rademacher_torch.certificates.norms import certify
from rademacher_torch.certificates.rounding import certify_rounded

__all__ = ["certify", "certify_rounded"]
