"""The kinds of argument that several commands take."""

import argparse
import re
from collections.abc import Callable

from .._checks import parse_number

TOKENIZER = "a Hugging Face name, a tokenizer.json or its folder, or `bytes`"


def count(text: str) -> int:
    """81250, 81,250, 81_250 or 8.125e4."""
    has_commas = re.fullmatch(r"\d{1,3}(,\d{3})+", text)
    number = parse_number(text.replace(",", "") if has_commas else text)
    if isinstance(number, int) and number >= 0:
        return number
    raise argparse.ArgumentTypeError(f"must be a whole number that is not negative, not {text!r}")


def positive(text: str) -> int:
    if (number := count(text)) == 0:
        raise argparse.ArgumentTypeError("must be at least 1, not 0")
    return number


def up_to(limit: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if (value := positive(text)) > limit:
            raise argparse.ArgumentTypeError(f"must be at most {limit:,}, not {text}")
        return value

    return number
