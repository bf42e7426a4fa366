"""A stream under transformers' `Trainer` and TRL's `SFTTrainer`. See docs/transformers.md."""

from .dataset import StreamDataset

__all__ = ["StreamDataset"]
