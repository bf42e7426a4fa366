import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pipeline_data.order.mixture import Mixture

from .. import oracles

BOUND = 1.68  # half the sum of the reciprocals of Fibonacci's numbers


def named(numbers):
    return {f"s{i}": number for i, number in enumerate(numbers)}


all_weights = st.one_of(
    st.lists(numbers, min_size=1, max_size=12).filter(any).map(named)
    for numbers in (
        st.integers(0, 4),
        st.integers(0, 2**64),
        st.floats(0, 1),
        st.integers(0, 100) | st.floats(0, 1e308),
    )
)


def worst_error(weights, num_samples):
    """Over every prefix and source. An error peaks just before or after a draw, or at the end."""
    mixture = Mixture(weights)
    total = sum(map(Fraction, weights.values()))
    shares = np.array([float(Fraction(weight) / total) for weight in weights.values()])
    sources, earlier = mixture.draws(0, num_samples)
    counts = np.bincount(sources, minlength=len(weights))
    assert np.array_equal(counts, mixture.counts(num_samples))
    ranks = np.concatenate([np.arange(count) for count in counts])
    assert np.array_equal(earlier[np.argsort(sources, kind="stable")], ranks)
    before = earlier - np.arange(num_samples) * shares[sources]
    errors = (before, before + 1 - shares[sources], counts - num_samples * shares)
    return max(np.abs(error).max() for error in errors)


@pytest.mark.parametrize(
    ("weights", "initials", "late_counts"),
    [
        (
            {"web": 5, "code": 3, "math": 2},
            "cwmwcwmwcwcwmwcwmwcwcwmwcwmwcw",
            [500000000000000001, 300000000000000001, 200000000000000001],
        ),
        (
            {"web": 0.7, "code": 0.2, "math": 0.1},
            "wcwwmwwwcwwcwwmwwwcwwcwwmwwwcw",
            [699999999999999977, 200000000000000017, 100000000000000009],
        ),
        (
            dict.fromkeys("dcbae", 1),
            "acedbacedbacedbacedbacedbacedb",
            [2 * 10**17 + extra for extra in (0, 1, 0, 1, 1)],
        ),
    ],
)
def test_the_order_that_checkpoints_rely_on_never_changes(weights, initials, late_counts):
    mixture = Mixture(weights)
    assert "".join(list(weights)[source][0] for source in mixture.draws(0, 30)[0]) == initials
    assert mixture.counts(10**18 + 3).tolist() == late_counts


@given(all_weights, st.integers(0, 100) | st.integers(0, 2**63 - 11))
@example(named([2**62, 2**62 - 1]), 2**63 - 11)
@example(named([2**62, 2**62 + 1]), 2**63 - 11)
@example(named([5e-324, 1e308, 1e308]), 2**62)
def test_draws_and_counts_equal_the_oracle(weights, first):
    mixture, names = Mixture(weights), list(weights)
    sources, earlier = mixture.draws(first, 10)
    drawn = [(names[source], count) for source, count in zip(sources, earlier, strict=True)]
    assert drawn == [oracles.mixture_draw(weights, first + i) for i in range(10)]
    assert mixture.counts(first).tolist() == list(oracles.mixture_counts(weights, first).values())


@given(all_weights)
def test_every_prefix_is_within_two_samples_of_its_weights(weights):
    assert worst_error(weights, 3000) < BOUND


@given(all_weights, st.integers(0, 10**15))
def test_late_prefixes_are_as_near(weights, num_samples):
    total = sum(map(Fraction, weights.values()))
    counts = Mixture(weights).counts(num_samples).tolist()
    for count, weight in zip(counts, weights.values(), strict=True):
        assert abs(count - num_samples * Fraction(weight) / total) < BOUND


def test_a_deep_tree_is_more_than_one_sample_off_but_within_the_bound():
    numbers = [1024, 1044, 2097, 2768, 5355, 7767, 11245, 18810, 33404, 56707, 91496, 151193]
    assert 1.15 < worst_error(named(numbers), 200_000) < BOUND


@pytest.mark.parametrize(
    "numbers",
    [np.ones(1000), np.random.default_rng(0).random(1000), 1 / np.arange(1, 1001) ** 2],
    ids=["equal", "uniform", "long tail"],
)
def test_a_thousand_sources_are_as_near(numbers):
    assert worst_error(named(numbers), 100_000) < BOUND


def test_a_weight_of_two_in_a_million_gets_its_share():
    weights = {"web": 0.7, "code": 0.3 - 2e-6, "rare": 2e-6}
    assert worst_error(weights, 1_100_000) < BOUND
    assert Mixture(weights).counts(10**9)[2] == 2000


@given(all_weights, st.data())
def test_neither_the_order_of_listing_nor_a_weight_of_zero_has_an_effect(weights, data):
    def drawn(weights):
        return [list(weights)[source] for source in Mixture(weights).draws(0, 200)[0]]

    listed = data.draw(st.permutations([*weights.items(), ("unused", 0)]))
    assert drawn(dict(listed)) == drawn(weights)


@pytest.mark.parametrize("factor", [2, 1.0, np.int8(3), np.float32(4), 2.0**70, 10**30])
def test_a_common_factor_of_whole_weights_has_no_effect(factor):
    scaled = Mixture(named(weight * factor for weight in (5, 3, 2, 2)))
    assert np.array_equal(scaled.draws(2**62, 50), Mixture(named([5, 3, 2, 2])).draws(2**62, 50))


@pytest.mark.parametrize(
    ("weight", "error"),
    [(weight, ValueError) for weight in (-1, -1e-300, math.nan, math.inf)]
    + [(weight, TypeError) for weight in ("1", None, True, 1j, [1])],
)
def test_a_bad_weight_is_refused_by_name(weight, error):
    with pytest.raises(error, match="the weight of 'code'"):
        Mixture({"web": 1, "code": weight})


@pytest.mark.parametrize("weights", [{}, {"web": 0, "code": 0.0}])
def test_some_weight_must_be_above_zero(weights):
    with pytest.raises(ValueError, match="above 0"):
        Mixture(weights)


@pytest.mark.parametrize(
    ("bad", "error"), [(-1, ValueError), (2**63, ValueError), (2.5, TypeError)]
)
def test_a_bad_sample_number_is_refused_not_truncated(bad, error):
    with pytest.raises(error, match="first_sample"):
        Mixture({"web": 1}).draws(bad, 1)
    with pytest.raises(error, match="num_samples"):
        Mixture({"web": 1}).counts(bad)


@given(
    st.lists(st.integers(1, 50) | st.integers(1, 2**40), min_size=1, max_size=6),
    st.integers(0, 2**50),
)
def test_one_sources_count_and_sample_agree_with_the_draws(weights, first):
    mixture = Mixture(named(weights))
    for sample, (source, earlier) in enumerate(
        np.transpose(mixture.draws(first, 20)).tolist(), first
    ):
        assert (mixture.sample_of(source, earlier), mixture.count_of(source, sample)) == (
            sample,
            earlier,
        )
