"""The ways in which bytes, TOML and JSON are damaged."""

import re
from random import Random
from typing import Any

_NUMBERS = [0, 1, 2, 7, -1, 255, 2**15, 2**24, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]
_VALUES: list[Any] = [*_NUMBERS, 2**64, 10**400, 0.5, 1e308, float("nan"), True, None, "", "a"]
_VALUES += ["\0", "\ud800", [], [[]], [0, 0], {}, {"a": 0}, {"a": {}}]
_TOML = [*map(str, _NUMBERS), "0.5", "1e308", "1e-320", "nan", "inf", "true", '""', '"1e99"', "[]"]
_TOML += [
    "{}",
    "{ a = 0 }",
    "{ a.b = 1 }",
    "[[1]]",
    "1979-05-27",
    '"a\\u0000"',
    '"$NOT_SET"',
    '"*"',
]
_TOML += ["9" * 5000, "0x" + "f" * 4000, "[" * 2000 + "]" * 2000, f'"{"x" * 5000}"', '"whole"']


def of_bytes(random: Random, data: bytes, extent: int) -> bytes:
    """One change within the first `extent` bytes, or at the end."""
    at = random.randrange(min(extent, len(data)))
    width = random.choice([1, 2, 4, 8])
    match random.randrange(7):
        case 0 | 1 | 2:
            new = bytes([data[at] ^ 1 << random.randrange(8)])
        case 3:
            new = random.randbytes(width)
        case 4:
            at -= at % width
            new = (random.choice(_NUMBERS) % 256**width).to_bytes(width, "little")
        case 5:
            return data[: random.choice([at, random.randrange(len(data))])]
        case _:
            return data + random.randbytes(width)
    return (data[:at] + new + data[at + len(new) :])[: len(data)]


def of_toml(random: Random, text: str) -> bytes:
    lines = text.splitlines()
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(lines))
        match random.randrange(8):
            case 0:
                del lines[at]
            case 1:
                lines.insert(at, lines.pop(random.randrange(len(lines))))
            case 2:
                lines[at] = re.sub(r"\d+", lambda _: str(random.choice(_NUMBERS)), lines[at])
            case _:
                lines[at] = re.sub("= .*", lambda _: f"= {random.choice(_TOML)}", lines[at])
    data = "\n".join(lines).encode()
    return of_bytes(random, data, len(data)) if random.random() < 0.2 else data


def of_json(random: Random, value: Any) -> Any:
    """A copy in which one value is replaced or left out."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.1:
        return random.choice(_VALUES)
    copy = value.copy()
    key: Any = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if random.random() < 0.15:
        del copy[key]
    else:
        copy[key] = of_json(random, value[key])
    return copy
