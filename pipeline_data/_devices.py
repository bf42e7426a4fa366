"""Moves host data to a device. Only code that makes tensors imports this, and with it torch."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray


def checked_device(device: str | int | torch.device) -> torch.device:
    """`device` with its index, so that every thread means the caller's current GPU by "cuda"."""
    try:
        target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must be one of torch's, not {device!r}: {error}") from None
    if target.type != "cuda":
        return target
    if not torch.cuda.is_available():
        raise ValueError(f'device is {device!r}, but torch sees no GPU here. Pass device="cpu".')
    return torch.device("cuda", torch.cuda.current_device()) if target.index is None else target


def to_device(data: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy to CUDA runs on the current stream. torch keeps its pinned buffer until it is done."""
    tensor = data if isinstance(data, torch.Tensor) else torch.from_numpy(data)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class SideStream:
    """Copies to a GPU on a stream of its own, while the trainer computes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def move(self, data: NDArray[Any] | torch.Tensor) -> torch.Tensor:
        """The result is complete after `wait`."""
        if self._stream is None:
            return to_device(data, self._device)
        with torch.cuda.stream(self._stream):
            return to_device(data, self._device)

    def wait(self) -> None:
        """The loading thread waits for the copies, so that no stream of the trainer's has to."""
        if self._stream is not None:
            self._stream.synchronize()

    def hand_over(self, tensors: Sequence[torch.Tensor]) -> None:
        """Tell torch not to reuse the memory of `tensors` while the current stream may read it."""
        if self._stream is not None:
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream(self._device))
