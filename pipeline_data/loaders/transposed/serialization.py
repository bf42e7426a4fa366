"""Micro-batches as bytes, without a pickle: a JSON manifest, then the bytes of each tensor."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._devices import copy_to_host
from ...batch.assembly import Bytes

_ALIGNMENT = 64


class Field(NamedTuple):
    """A copy of one value of a micro-batch, so that the iterable may reuse its buffers."""

    description: Any  # JSON, in which a tensor is its dtype and shape
    tensor_bytes: list[Bytes]


def freeze(micro_batch: Any) -> dict[str, Field]:
    if not isinstance(micro_batch, Mapping) or not all(isinstance(k, str) for k in micro_batch):
        raise TypeError(
            f"A micro-batch must be a dict with strings as keys, not {_brief(micro_batch)}. "
            "Return one from the dataset or from collate_fn."
        )
    fields = {}
    for name, value in micro_batch.items():
        tensor_bytes: list[Bytes] = []
        fields[name] = Field(_describe(name, value, tensor_bytes), tensor_bytes)
    return fields


def to_bytes(micro_batches: Sequence[Mapping[str, Field]]) -> Bytes:
    descriptions = [{name: f.description for name, f in m.items()} for m in micro_batches]
    manifest = json.dumps(descriptions).encode()
    parts = [np.frombuffer(len(manifest).to_bytes(8, "little") + manifest, np.uint8)]
    parts += [data for m in micro_batches for field in m.values() for data in field.tensor_bytes]
    padding = np.zeros(_ALIGNMENT, np.uint8)
    return np.concatenate([p for part in parts for p in (part, padding[: _gap(len(part))])])


def from_bytes(data: Bytes, place: Callable[[torch.Tensor], torch.Tensor]) -> list[dict[str, Any]]:
    """The micro-batches in `data`. Each tensor shares its memory, and goes through `place`."""
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    descriptions = json.loads(data[8:end].tobytes())

    def rebuild(description: Any) -> Any:
        nonlocal end
        match description:
            case ["tensor", dtype_name, shape]:
                dtype = getattr(torch, dtype_name)
                start = end + _gap(end)
                end = start + torch.Size(shape).numel() * dtype.itemsize
                return place(_as_tensor(data[start:end], dtype, shape))
            case ["dict", items]:
                return {key: rebuild(value) for key, value in items}
            case ["list", items]:
                return [rebuild(item) for item in items]
            case ["tuple", items]:
                return tuple(rebuild(item) for item in items)
        return description

    return [{name: rebuild(value) for name, value in m.items()} for m in descriptions]


def _describe(name: str, value: Any, tensor_bytes: list[Bytes]) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, torch.Tensor) and _is_dense(value):
        data = np.empty(value.numel() * value.element_size(), np.uint8)
        copy_to_host(value, _as_tensor(data, value.dtype, value.shape))
        tensor_bytes.append(data)
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape)]
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return ["dict", [[key, _describe(name, v, tensor_bytes)] for key, v in value.items()]]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [_describe(name, item, tensor_bytes) for item in value]]
    raise TypeError(
        f"The field {name!r} holds {_brief(value)}, which cannot be sent. Use dense tensors, "
        "strings, numbers and None, alone or in lists and dicts. torch.as_tensor converts an array."
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _as_tensor(data: Bytes, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if not len(data):
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return torch.from_numpy(data).view(dtype).view(tuple(shape))


def _gap(num_bytes: int) -> int:
    return -num_bytes % _ALIGNMENT


def _brief(value: Any) -> str:
    return f"the {type(value).__name__} {repr(value)[:60]}"
