"""Moves host data to a device. Only code that makes tensors imports this, and with it torch."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# For each size of an element, a dtype that NumPy has too.
_PLAIN_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.cdouble}
# torch hands out the 32 streams of each priority in turn, so two users of one priority may get the
# same stream, and wait for each other. Trainers ask for 0 or -1, and NCCL for 0 or the highest, -3.
_PRIORITY = -2


def checked_device(device: str | int | torch.device) -> torch.device:
    """`device` with its index, so that "cuda" or "xpu" is the caller's device in every thread."""
    try:
        target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must be one of torch's, not {device!r}: {error}") from None
    if target.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f'device is {device!r}, but torch sees no GPU here. Pass device="cpu".')
    if target.index is None and _is_accelerator(target):
        return torch.device(target.type, torch.accelerator.current_device_index())
    return target


def _is_accelerator(device: torch.device) -> bool:
    if device.type == "cpu" or not torch.accelerator.is_available():
        return False
    return torch.accelerator.current_accelerator() == torch.device(device.type)


def to_device(data: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy to CUDA runs on the current stream. torch keeps its pinned buffer until it is done."""
    tensor = data if isinstance(data, torch.Tensor) else torch.from_numpy(data)
    if device.type == "cpu" and tensor is not data:  # `to` would give up the GIL for nothing
        return tensor
    if device.type != "cuda" or tensor.device.type != "cpu":
        return tensor.to(device)
    if not tensor.is_pinned():
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        copy_to_host(tensor, pinned)
        tensor = pinned
    return tensor.to(device, non_blocking=True)


def copy_to_host(source: torch.Tensor, target: torch.Tensor) -> None:
    """By NumPy where it can, because torch's copy would start an OpenMP team for this thread."""
    source, plain = source.detach(), _PLAIN_DTYPES[source.element_size()]
    if source.device.type == "cpu" and type(source) is torch.Tensor:
        values = source.resolve_conj().resolve_neg().view(plain).numpy()
        np.copyto(target.view(plain).numpy(), values)
    else:
        target.copy_(source)


class SideStream:
    """Copies to a GPU on a stream of its own, while the trainer computes."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_host = device, device.type == "cpu"
        self._stream = torch.cuda.Stream(device, _PRIORITY) if device.type == "cuda" else None
        self.forget_pauses()

    def forget_pauses(self) -> None:
        """In a forked child, a lock may belong to a thread that is not there."""
        # Whoever may use the device holds one of these. Two threads can do so at once.
        self._iterating, self._moving = threading.RLock(), threading.RLock()
        self._num_pauses = 0

    def thread_set_up(self) -> Callable[[], None]:
        """Call this in the trainer's thread, and its result in a new one, which starts on GPU 0."""
        if _is_accelerator(self._device):
            return partial(torch.accelerator.set_device_index, self._device.index)
        # A user's iterable may compute on the trainer's GPU. But choosing a GPU makes a context on
        # it, and GPU 0 is current also for every trainer that has not chosen its own yet.
        if torch.cuda.is_initialized() and (index := torch.cuda.current_device()) != 0:
            return partial(torch.cuda.set_device, index)
        return lambda: None

    def host_memory(self, num_bytes: int) -> NDArray[np.uint8]:
        """Memory from which `move` needs no further copy on the host: for CUDA, it is pinned."""
        if self._stream is None:
            return np.empty(num_bytes, np.uint8)
        with self.unpaused():
            return torch.empty(num_bytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the trainer's thread. It first waits for work that has begun."""
        with self._iterating, self._moving:
            self._num_pauses += 1
            try:
                yield
            finally:
                self._num_pauses -= 1

    def unpaused(self, *, iterating: bool = False) -> contextlib.AbstractContextManager[Any]:
        """A loading thread moves data, or runs a user's iterable, only within this."""
        return self._iterating if iterating else self._moving

    def pause_lifted(self) -> contextlib.AbstractContextManager[Any]:
        """For the trainer's thread, while it waits for the loading thread."""
        return self._lifted() if self._num_pauses else contextlib.nullcontext()

    @contextlib.contextmanager
    def _lifted(self) -> Iterator[None]:
        count, self._num_pauses = self._num_pauses, 0
        for lock in [self._iterating, self._moving] * count:
            lock.release()
        try:
            yield
        finally:
            for lock in [self._iterating, self._moving] * count:
                lock.acquire()
            self._num_pauses = count

    def move(self, data: NDArray[Any] | torch.Tensor) -> torch.Tensor:
        """The result is complete after `wait`. Until then, leave `data` as it is."""
        if self._stream is None:
            return to_device(data, self._device)
        with torch.cuda.stream(self._stream):
            return to_device(data, self._device)

    def move_all(self, arrays: Sequence[NDArray[Any]]) -> list[torch.Tensor]:
        """For a loading thread. The results are complete."""
        with self.unpaused():
            if self._is_host:
                return list(map(torch.from_numpy, arrays))
            tensors = list(map(self.move, arrays))
            self.wait()
            return tensors

    def wait(self) -> None:
        """The loading thread waits for the copies, so that no stream of the trainer's has to."""
        if self._stream is not None:
            self._stream.synchronize()

    def hand_over(self, tensors: Sequence[torch.Tensor]) -> None:
        """Tell torch not to reuse the memory of `tensors` while the current stream may read it."""
        if self._stream is not None:
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream(self._device))
