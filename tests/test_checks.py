import math
from fractions import Fraction

import numpy as np
import pytest

from pipeline_data import _checks


@pytest.mark.parametrize("value", [3, np.int8(3), np.uint64(3)])
def test_integers_of_any_type_become_ints(value):
    for number in (_checks.integer("n", value, 3, 3), _checks.index("n", value, 4)):
        assert (type(number), number) == (int, 3)


@pytest.mark.parametrize("value", [2.5, 2.0, np.float32(2), True, "2", None, [2]])
def test_what_is_no_integer_is_not_converted(value):
    with pytest.raises(TypeError, match="seq_len must be an integer, not"):
        _checks.integer("seq_len", value)


def test_a_minimum_of_none_allows_negative_integers():
    assert _checks.integer("seed", -(2**70), None) == -(2**70)


@pytest.mark.parametrize(
    ("check", "arguments", "message"),
    [
        (_checks.integer, [-1], "x must be at least 0, not -1."),
        (_checks.integer, [6, 1, 5], "x must be at most 5, not 6."),
        (_checks.index, [-1, 4], "x must be from 0 to 3, not -1."),
        (_checks.index, [4, 4], "x must be from 0 to 3, not 4."),
        (_checks.amount, [-0.5], "x must be finite and at least 0, not -0.5."),
        (_checks.amount, [math.nan], "x must be finite and at least 0, not nan."),
        (_checks.amount, [math.inf], "x must be finite and at least 0, not inf."),
        (_checks.one_of, [None, ["full", "min"]], "x must be one of 'full', 'min', not None."),
        (
            _checks.one_of,
            ["FUL", ["full"]],
            "x must be one of 'full', not 'FUL'. Did you mean 'full'?",
        ),
    ],
)
def test_an_error_gives_the_rule_and_the_value_in_the_class_asked_for(check, arguments, message):
    with pytest.raises(ValueError) as default:
        check("x", *arguments)
    with pytest.raises(IndexError) as chosen:
        check("x", *arguments, error=IndexError)
    assert str(default.value) == str(chosen.value) == message


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0, 0), (10**400, 10**400), (np.int64(2**62 + 1), 2**62 + 1), (Fraction(1, 2), 0.5)],
    ids=["zero", "huge", "numpy", "fraction"],
)
def test_a_whole_amount_stays_exact(value, expected):
    number = _checks.amount("weight", value)
    assert (type(number), number) == (type(expected), expected)


@pytest.mark.parametrize("value", [True, np.True_, "1", None, 1j])
def test_what_is_no_number_is_no_amount(value):
    with pytest.raises(TypeError, match="weight must be a number"):
        _checks.amount("weight", value)


def test_a_flag_is_true_or_false():
    assert _checks.flag("shuffle", np.True_) is True
    assert _checks.flag("shuffle", False) is False
    for value in ("false", "", None, 2):
        with pytest.raises(TypeError, match="shuffle must be true or false"):
            _checks.flag("shuffle", value)


def test_a_choice_is_returned():
    assert _checks.one_of("mode", "min", ["full", "min"]) == "min"


def test_a_word_near_to_nothing_gets_no_offer():
    assert _checks.nearest("zebra", ["seq_len", "seed"]) == ""


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[(text, 1000) for text in ("1000", " 1_000 ", "1e3", "+0.1E4")],
        ("1.000", 1.0),  # in much of Europe that is a thousand, so it is no whole number
        ("-2.5e-1", -0.25),
        ("123456789012345678901e2", 12345678901234567890100),
        *[(text, None) for text in ("", "1,000", "1__0", "inf", "nan", "0x10", "1e999")],
    ],
)
def test_numbers_are_read_as_people_type_them(text, number):
    assert repr(_checks.parse_number(text)) == repr(number)
