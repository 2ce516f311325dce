"""The certificates that every check asks for."""

from rademacher_torch.certificates.held_out import HeldOutError, HeldOutLoss
from rademacher_torch.certificates.protocol import Certificate
from rademacher_torch.certificates.training_norms import TrainingNorms

CERTIFICATES: tuple[Certificate, ...] = (
    HeldOutLoss(),
    HeldOutError(),
    TrainingNorms(),
)
