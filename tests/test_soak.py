"""A short soak, and that its comparison can fail."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from pipeline_data import PipelineLoader, TokenStream, Topology
from tools.soak.comparison import Wrong, check
from tools.soak.rows import Rows
from tools.soak.scenario import FIELDS, random_scenario

pytestmark = pytest.mark.slow


def test_a_short_soak_finds_no_wrong_batch_and_no_hang():
    command = [sys.executable, "-m", "tools.soak", "--seed", "3", "--faults", "150", "--jobs", "4"]
    root = Path(__file__).parent.parent
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    summary = result.stdout.splitlines()[-2].replace(",", "")
    counts = {name: int(count) for count, name in re.findall(r"(\d+) (\w+)", summary)}
    assert counts["faults"] >= 150 and counts["kills"] + counts["stops"] >= 8
    assert counts["interrupts"] and counts["read"] and counts["resumes"] and counts["batches"]


def test_the_comparison_notices_one_wrong_number_anywhere(tmp_path):
    scenario = random_scenario(Random(0), tmp_path, is_remote=False)
    options = {"micro_batch_size": 4, "context_layout": "zigzag", "max_segments": None}
    options |= {"fields": FIELDS, "balance": False}
    topology, rows = Topology(dp_rank=1, dp_size=2, cp_size=2), Rows(scenario, "train")
    batch = next(iter(PipelineLoader(TokenStream(scenario.recipe), topology, **options)))
    micros = range(batch.micro_batch_num)
    check(batch, rows, 0, micros, topology, options)
    for name in (*FIELDS, "source_ids", "cu_seqlens", "rows"):
        getattr(batch, name).reshape(-1)[-1] += 1
        with pytest.raises(Wrong, match=f"^{name} of step 0"):
            check(batch, rows, 0, micros, topology, options)
        getattr(batch, name).reshape(-1)[-1] -= 1
    with pytest.raises(Wrong, match="^input_ids of step 1"):
        check(replace(batch, step=1), rows, 1, micros, topology, options)
