"""The Lightning callback."""

from rademacher_torch.callback.hooks import RademacherCallback

__all__ = ["RademacherCallback"]
