"""A stream under transformers' `Trainer` and TRL's `SFTTrainer`. See docs/reference/trainers.md."""

from .dataset import StreamDataset

__all__ = ["StreamDataset"]
