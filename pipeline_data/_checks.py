"""Argument checks that all parts share. Each error states the rule and the value that broke it."""

import difflib
import math
import numbers
import operator
import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

INT64_MAX = 2**63 - 1

_MOST_LISTED = 5
_MOST_DIGITS = 1000  # Python refuses to print a number that is a few times as long
_TOO_LONG = 10**_MOST_DIGITS
_NUMBER = re.compile(r"[+-]?\d+(_\d+)*(?P<fraction>\.\d+)?(?P<exponent>[eE][+-]?\d{1,2})?")


def integer(
    name: str,
    value: Any,
    minimum: int | None = 0,
    maximum: int | None = None,
    *,
    error: type[Exception] = ValueError,
) -> int:
    """`value` as an int within bounds. NumPy's integers pass; 2.5, 2.0 and True do not."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {shown(value)}.")
    if abs(number) >= _TOO_LONG:
        raise error(f"{name} must have at most {_MOST_DIGITS:,} digits.")
    if minimum is not None and number < minimum:
        raise error(f"{name} must be at least {minimum}, not {number}.")
    if maximum is not None and number > maximum:
        raise error(f"{name} must be at most {maximum}, not {number}.")
    return number


def index(name: str, value: Any, size: int, *, error: type[Exception] = ValueError) -> int:
    """`value` as one of 0 to `size - 1`: a rank, a slot, a row."""
    number = integer(name, value, None, error=error)
    if not 0 <= number < size:
        raise error(f"{name} must be from 0 to {size - 1}, not {number}.")
    return number


def amount(name: str, value: Any, *, error: type[Exception] = ValueError) -> int | float:
    """`value` as a finite int or float that is not negative: a weight, a time."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {shown(value)}.")
    is_whole = isinstance(value, numbers.Integral)
    number = integer(name, value, None, error=error) if is_whole else float(value)
    if not 0 <= number < math.inf:
        raise error(f"{name} must be finite and at least 0, not {number}.")
    return number


def parse_number(text: str) -> int | float | None:
    """The number that a person has typed, or None. 1000, 1_000 and 1e3 are ints; 1.000 is not."""
    if len(text) > _MOST_DIGITS or not (match := _NUMBER.fullmatch(text.strip())):
        return None
    exact = Decimal(match[0])
    is_whole = exact == int(exact) and (match["exponent"] or not match["fraction"])
    return int(exact) if is_whole else float(exact)


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. Strings are refused, because `bool("false")` is true."""
    if value not in (True, False):
        raise TypeError(f"{name} must be true or false, not {shown(value)}.")
    return bool(value)


def one_of(
    name: str, value: Any, choices: Collection[str], *, error: type[Exception] = ValueError
) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise error(f"{name} must be one of {listed}, not {shown(value)}.{nearest(value, choices)}")
    return value


def shown(value: object) -> str:
    """What a user has given, for a message. It ends at the first URL, which may hold a secret."""
    return re.sub(r"(?s)(://|(?<=http):/|(?<=https):/).*", r"\1...", repr(value))


def nearest(word: object, choices: Collection[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt word, or nothing."""
    matches = difflib.get_close_matches(str(word).lower(), list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def listed(items: Sequence[str], separator: str) -> str:
    """The first few of `items`, for a message."""
    more = [f"and {len(items) - _MOST_LISTED:,} more"] if len(items) > _MOST_LISTED else []
    return separator.join([*items[:_MOST_LISTED], *more])
