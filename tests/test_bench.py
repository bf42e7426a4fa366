"""The benchmark runs, and refuses wrong outputs. No figure is judged here."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tools.bench.baselines import Limit, NumPyRows, TunedNumPyRows
from tools.bench.checks import WrongOutput
from tools.bench.contenders import FOUR_FIELDS, StreamCalls, Work, race, work_of
from tools.bench.corpus import STEP_ROWS, write_corpus
from tools.bench.results import Case, Report
from tools.bench.setting import Setting
from tools.bench.tables import as_markdown

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), 2, 2 * STEP_ROWS)


@pytest.fixture(scope="module")
def stream(corpus):
    return corpus.stream()


def spoiled(corpus, stream, spoil, has_own_order):
    class Spoiled(StreamCalls):
        def fields_of(self, batch):
            spoil(batch)
            return super().fields_of(batch)

    contender = Spoiled(work_of(corpus, stream, STEP_ROWS, FOUR_FIELDS), stream)
    contender.has_own_order = has_own_order
    return contender


@pytest.mark.parametrize("has_own_order", [False, True])
@pytest.mark.parametrize("field", FOUR_FIELDS)
def test_one_wrong_value_fails_the_check(corpus, stream, field, has_own_order):
    def spoil(batch):
        getattr(batch, field)[77, 2000] += 2

    with pytest.raises(WrongOutput, match=f"{field} are wrong|not text of the corpus"):
        spoiled(corpus, stream, spoil, has_own_order).check(range(1))


@pytest.mark.parametrize("has_own_order", [False, True])
def test_a_repeated_row_stops_a_race_and_names_the_contender(corpus, stream, has_own_order):
    def repeat(batch):
        for field in FOUR_FIELDS:
            getattr(batch, field)[1] = getattr(batch, field)[0]

    with pytest.raises(WrongOutput, match="TokenStream: it"):
        race([spoiled(corpus, stream, repeat, has_own_order)], turns=1, turn_steps=1)


def test_right_outputs_pass_the_check(corpus, stream, tmp_path):
    work = work_of(corpus, stream, 8)
    limit = Limit(work, Setting(tmp_path, quick=True, peers=False).compiled("limit.c"))
    unspoiled = spoiled(corpus, stream, lambda batch: None, has_own_order=True)
    for contender in (limit, NumPyRows(work), TunedNumPyRows(work), unspoiled):
        assert contender.check(range(1)) is None


def test_a_timing_that_would_read_a_window_twice_is_refused(corpus):
    with pytest.raises(WrongOutput, match="twice"):
        Work(corpus, lambda step: np.array([[0, step % 2]]), 1).places(range(3))


def test_a_ratio_is_taken_turn_by_turn_and_a_missed_target_is_shown():
    case = Case("case", "ms", {"a": [1, 20, 9], "b": [4, 40, 10]})
    case.compare("a", "b", "percent", at_least=0.7).compare("a", "b", "fraction", at_most=0.5)
    case.compare("a", "absent", "times", at_least=1)
    assert [(target.measured, target.is_met) for target in case.targets] == [
        (0.5, False),
        (0.5, True),
    ]
    table = " ".join(as_markdown(Report("command", {}, {}, [case])).split())
    assert "| 50% | at least 70% | **no** |" in table and "| 1/2 | at most 1/2 | yes |" in table


@pytest.mark.slow
@pytest.mark.timeout(620)
def test_a_quick_run_has_every_group_leaves_no_file_and_renews_the_page(tmp_path):
    from tools.bench import page

    command = [sys.executable, "-m", "tools.bench", "--quick", "--json", "--dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert not list(tmp_path.iterdir())
    report = Report.from_json(json.loads(result.stdout))
    text = as_markdown(report)
    for words in (
        "Windows, 16 rows",
        "ReadOnceDataset",
        "2 ms a read",
        "First batch",
        "Samplers",
        "PP 2",
    ):
        assert words in text
    assert "Tokenizing" in text and "megatron-core need --peers" in text
    assert ("Cold, " in text) != ("The cold cases" in text)  # tmpfs has no cold

    copy = tmp_path / "benchmark.md"
    copy.write_text((ROOT / "docs" / "benchmark.md").read_text())
    page.renew(copy, report)
    assert copy.read_text().endswith(as_markdown(report, with_targets=False) + "\n")
    assert copy.read_text().count("### Ratios") == 1 and "at least" not in copy.read_text()
    assert "Windows, 128 rows a step" in copy.with_suffix(".svg").read_text()
