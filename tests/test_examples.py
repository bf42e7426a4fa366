"""The demo and the other example in tools/, run as users run them."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.pipelining import Schedule1F1B

from pipeline_data.cli.main import main
from tests.cli.support import write_records
from tests.corpora import documents, write_raw

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
runs_the_demo = pytest.mark.skipif(
    "return_outputs" not in inspect.signature(Schedule1F1B.step).parameters,
    reason="this torch's pipeline schedules are too old for the demo",
)


def run(module, *arguments):
    command = [sys.executable, "-m", f"tools.{module}", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)


def assert_trains_and_resumes(result):
    assert result.returncode == 0, result.stdout + result.stderr
    first, last = re.search(
        r"unchanged. The loss went from (\S+) to (\S+)\.", result.stdout
    ).groups()
    assert float(last) < float(first)
    rows = re.findall(r"^ +\d+  (\w{8}) +(\S+)  (\w{8}) +(\S+)$", result.stdout, re.MULTILINE)
    assert len({row[0] for row in rows}) == 5
    for batch, loss, resumed_batch, resumed_loss in rows:
        assert batch == resumed_batch
        assert float(loss) == pytest.approx(float(resumed_loss), abs=0.002)


@runs_the_demo
def test_the_demo_learns_pythons_own_text_and_resumes_on_another_layout():
    result = run("demo", "--steps", 10)
    assert_trains_and_resumes(result)
    assert "The mix: code 75.0%, help 25.0%" in result.stdout
    assert len(re.findall(r"PP \d, DP \d +10,320 +10,320", result.stdout)) == 4


@runs_the_demo
def test_the_demo_takes_a_users_files_and_says_what_they_lack(tmp_path):
    path = write_raw(tmp_path / "train.bin", documents(50_000, 0), "uint16")
    refused = run("demo", path)
    assert refused.returncode == 1
    assert 'dtype="uint16"' in refused.stderr and "Traceback" not in refused.stderr
    assert_trains_and_resumes(
        run("demo", path, "--dtype", "uint16", "--eot-token-id", 0, "--steps", 6)
    )


@runs_the_demo
def test_the_demo_takes_the_recipe_that_tokenize_writes(tmp_path):
    tokenize = [sys.executable, "-m", "pipeline_data", "tokenize", "BUILD.md", "--out", tmp_path]
    subprocess.run(tokenize, cwd=ROOT, check=True, timeout=60)
    with open(tmp_path / "recipe.toml", "a") as recipe:  # the demo keeps its own sizes
        recipe.write("\n[[phases]]\nstart_step = 4\nseq_len = 64\nglobal_batch_size = 3\n")
    assert_trains_and_resumes(run("demo", "--recipe", tmp_path / "recipe.toml", "--steps", 6))


@runs_the_demo
def test_the_demo_takes_masked_documents_that_are_longer_than_its_rows(tmp_path):
    records = [{"input_ids": [1, 2, 3] * n, "assistant_masks": [0, 1, 1] * n} for n in range(1, 60)]
    write_records(tmp_path / "in.jsonl", records)
    assert main(["tokenize", tmp_path / "in.jsonl", "--out", tmp_path / "out"]) == 0
    assert_trains_and_resumes(run("demo", "--recipe", tmp_path / "out/recipe.toml", "--steps", 6))


def test_the_transposed_example_shares_the_decoding():
    result = run("transposed_example")
    assert result.stdout.splitlines() == [
        "PP rank 0 decoded 24 images, and got patches and lengths of 48.",
        "PP rank 1 decoded 24 images, and got lengths and labels of 48.",
    ], result.stderr
