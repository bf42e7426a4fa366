"""Moves host data to a device. Only code that makes tensors imports this, and with it torch."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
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
        current_gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._gpu = device.index if device.type == "cuda" else current_gpu
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lock = threading.RLock()  # held by whoever may use the device
        self._num_pauses = 0

    def enter_thread(self) -> None:
        """A new thread starts on GPU 0, where it would make a context."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the trainer's thread. It first waits for work that has begun."""
        with self._lock:
            self._num_pauses += 1
            try:
                yield
            finally:
                self._num_pauses -= 1

    def unpaused(self) -> contextlib.AbstractContextManager[Any]:
        """The loading thread works on the device only within this."""
        return self._lock

    def pause_lifted(self, *, only_if: bool = True) -> contextlib.AbstractContextManager[Any]:
        """For the trainer's thread, while it waits for the loading thread."""
        return self._lifted() if self._num_pauses and only_if else contextlib.nullcontext()

    @contextlib.contextmanager
    def _lifted(self) -> Iterator[None]:
        count, self._num_pauses = self._num_pauses, 0
        for _ in range(count):
            self._lock.release()
        try:
            yield
        finally:
            for _ in range(count):
                self._lock.acquire()
            self._num_pauses = count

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
