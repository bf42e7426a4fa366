from collections import Counter

from tools.fuzz.cases import run_case


def test_damaged_files_recipes_and_states_are_read_rightly_or_refused(tmp_path):
    outcomes = Counter(run_case(seed, tmp_path) for seed in range(400))
    kinds = ("header", "index", "recipe", "state")
    assert set(outcomes) == {(kind, outcome) for kind in kinds for outcome in ("read", "refused")}
