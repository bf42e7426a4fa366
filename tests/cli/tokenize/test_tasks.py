"""Several tasks, and several workers, write what one would."""

import gzip
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.feather
import pytest

from pipeline_data import Recipe, RecipeError, Source, TokenFileError, TokenStream
from pipeline_data.cli.tokenize.launchers import own_cores

from ..support import (
    COMMAND,
    ENVIRONMENT,
    as_bytes,
    contents,
    documents_in,
    origins_in,
    recipe_in,
    texts,
    write_bpe,
    write_jsonl,
    write_table,
)

RECORDS = [{"id": str(n), "text": "" if n % 7 == 3 else t} for n, t in enumerate(texts(40, 5))]
LINES = "".join(json.dumps(r) + "\r\n" * (1 + (r["id"] == "20")) for r in RECORDS).rstrip()
WRITERS = {
    "a.jsonl": lambda path: path.write_text(LINES, "utf-8-sig"),
    "b.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "c.jsonl": lambda path: path.write_text(LINES, "utf-16"),
    "d.json": lambda path: path.write_text(json.dumps(RECORDS, indent=1)),
    "e.csv": lambda path: path.write_text(
        "id,text\n" + "".join(f'{r["id"]},"{r["text"]}"\n' for r in RECORDS), "utf-8"
    ),
    "f.parquet": lambda path: write_table(path, RECORDS),
    "g.arrow": lambda path: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(RECORDS), path),
    "h.txt": lambda path: path.write_text(RECORDS[0]["text"] * 50, "utf-8"),
}
TOKENIZE = ["tokenize", "in", "--out", "out", "--shard-bytes", "300"]


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith("SLURM_") or name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            monkeypatch.delenv(name)


def run_tasks(cli, count, *options, only=None):
    numbers = random.Random(count).sample(range(count), count) if only is None else only
    return [cli.ok(*TOKENIZE, *options, "--task", f"{n}/{count}") for n in numbers]


@pytest.mark.parametrize("names", [*([name] for name in WRITERS), list(WRITERS)], ids=str)
@pytest.mark.parametrize("count", [3, pytest.param(53, marks=pytest.mark.slow)])
def test_documents_and_origins_are_the_same_for_any_number_of_tasks(cli, names, count):
    os.mkdir("in")
    for name in names:
        WRITERS[name](Path("in", name))
    cli.ok(*TOKENIZE, "--out", "one")
    *earlier, last = run_tasks(cli, count)
    assert (documents_in("out"), origins_in("out")) == (documents_in("one"), origins_in("one"))
    assert "The recipe is" in last and not any("The recipe is" in each for each in earlier)
    listed = [path[:-4] for path in recipe_in("out")["sources"][0]["paths"]]
    assert listed == sorted(path.stem for path in Path("out").glob("*.bin"))
    if names[0] != "h.txt":  # every task has had its share
        assert len({name.split("-")[1] for name in listed}) >= min(count, 25)
    if len(names) == 1:  # the files have the same records, which `check` would find
        cli.ok("check", "out/recipe.toml", "--full")


def test_a_cut_at_any_byte_loses_and_repeats_no_line(cli):
    Path("in").write_text('{"text":"a"}\n\n{"text":"b"}\n{"text":"c"}')
    run_tasks(cli, Path("in").stat().st_size)
    assert documents_in("out") == as_bytes("abc")
    assert [number for _, number, _ in origins_in("out")] == [1, 3, 4]


def test_sources_and_skipped_records_are_joined(cli):
    write_jsonl("in/code/a.jsonl", [*texts(9), None])
    write_jsonl("in/web/a.jsonl", [None, *texts(20, seed=1), None])
    options = ["--source-per-folder", "--skip-bad-records"]
    cli.ok(*TOKENIZE, *options, "--out", "one")
    run_tasks(cli, 4, *options)
    assert documents_in("out") == documents_in("one")
    assert Path("out/skipped.txt").read_text() == Path("one/skipped.txt").read_text()
    recipe = recipe_in("out")
    assert [s["name"] for s in recipe["sources"]] == ["code", "web"] and recipe[
        "eot_token_id"
    ] == 256


def test_a_missing_task_is_named_wherever_the_folder_is_used(cli):
    write_jsonl("in", texts(40))
    assert "tasks 1-3, 5 are missing" in run_tasks(cli, 6, only=[0, 4])[-1]
    missing = "of its 6 tasks, tasks 1-3, 5 are missing"
    assert missing in cli.error(*TOKENIZE) and missing in cli.run("check", "out").out
    with pytest.raises(RecipeError, match=missing):
        Recipe.from_toml("out/recipe.toml")
    with pytest.raises(TokenFileError, match=missing):
        TokenStream(Recipe([Source("a", "out/*.bin")], seq_len=8, global_batch_size=1))
    run_tasks(cli, 6, only=[5, 3, 2, 1])
    whole = contents("out")
    next(Path("out").glob("shard-00004-*.bin")).unlink()
    run_tasks(cli, 6, only=[0, 4])
    assert contents("out") == whole


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--tokenizer", "bpe.json"], "--tokenizer"),
        (["--text-key", "text"], "--text-key"),
        (["--task", "1/4"], "number of tasks"),
    ],
)
def test_a_task_with_other_settings_is_named(cli, options, cause):
    write_jsonl("in", texts(40))
    write_bpe("bpe.json")
    run_tasks(cli, 3, only=[2])
    error = cli.error(*TOKENIZE, "--task", "1/3", *options)
    assert "Task 1 of" in error and f"another {cause} than task 2 of 3" in error


def test_a_task_that_slipped_in_with_other_settings_is_named_at_the_end(cli):
    write_jsonl("in", texts(40))
    run_tasks(cli, 2, "--shard-bytes", "999", only=[1])
    shutil.move("out", "other")
    run_tasks(cli, 2, only=[0])
    shutil.copytree("other/.tasks", "out/.tasks", dirs_exist_ok=True)
    assert "Task 1 was run with another --shard-bytes" in cli.run(*TOKENIZE, "--task", "0/2").err
    assert not Path("out/recipe.toml").exists()


def test_a_file_of_one_task_may_be_mended_and_a_shared_one_may_not(cli):
    documents = texts(100)
    write_jsonl("in/a.jsonl", documents[:97])
    write_jsonl("in/b.jsonl", [None])
    run_tasks(cli, 2, only=[0])
    assert "b.jsonl, line 1" in cli.error(*TOKENIZE, "--task", "1/2")
    write_jsonl("in/c.jsonl", ["new"])
    assert "another list of inputs" in cli.error(*TOKENIZE, "--task", "1/2")
    os.remove("in/c.jsonl")
    write_jsonl("in/b.jsonl", documents[97:])
    write_jsonl("in/a.jsonl", documents[1:97])
    assert "Task 1 shares it with another" in cli.error(*TOKENIZE, "--task", "1/2")
    write_jsonl("in/a.jsonl", documents[:97])
    run_tasks(cli, 2, only=[1])
    assert documents_in("out") == as_bytes(documents)


def array(own, first, last, count, step=1):
    values = {"ID": own, "MIN": first, "MAX": last, "COUNT": count, "STEP": step}
    return {f"SLURM_ARRAY_TASK_{name}": value for name, value in values.items()}


SRUN = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        (SRUN, "Task 1 of 2"),
        (SRUN | {"RANK": 5, "WORLD_SIZE": 8}, "Task 5 of 8"),
        (array(4, 1, 4, 4) | {"SLURM_PROCID": 0, "SLURM_NTASKS": 3}, "Task 3 of 4"),
        (array(10, 0, 20, 3, step=10) | SRUN, "Task 3 of 6"),
        (array(3, 3, 7, 2), "array has gaps"),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4}, "finds no Slurm array, srun or torchrun"),
    ],
)
def test_the_launcher_says_which_task_this_is(cli, monkeypatch, variables, said):
    write_jsonl("in", texts(40))
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    result = cli.run(*TOKENIZE, "--task", "auto")
    assert said in result.out + result.err


def test_tasks_on_one_machine_share_its_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert (own_cores(shares_machine=True), own_cores(shares_machine=False)) == (8, 64)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "16")
    assert own_cores(shares_machine=True) == 2


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.002)


LARGE = ["tokenize", "in", "--tokenizer", "bpe.json", "--shard-bytes", "1e5", "--out"]
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it finds processes in /proc")


@pytest.fixture
def large(cli):
    write_jsonl("in", texts(30_000))
    write_bpe("bpe.json")
    cli.ok(*LARGE, "one", "--workers", 1)


@pytest.mark.slow
@needs_proc
def test_four_tasks_under_torchrun_finish_after_one_is_killed(large):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "4"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--max-restarts", "1"]
    command = [*launcher, "--local-addr", "127.0.0.1", "-m", "pipeline_data", *LARGE, "out"]
    with subprocess.Popen(
        [*command, "--task", "auto"], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_for(Path("out/shard-00002-000001.bin").exists, process)
            [victim] = [
                pid
                for pid in children(process.pid)
                if b"\0RANK=2\0" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
            ]
            os.kill(victim, signal.SIGKILL)
            output, _ = process.communicate(timeout=200)
        finally:
            process.terminate()
    assert process.returncode == 0
    [line] = [line for line in output.splitlines() if "Task 2 of 4" in line]
    assert "kept from an earlier run" in line
    assert (documents_in("out"), origins_in("out")) == (documents_in("one"), origins_in("one"))
    assert TokenStream(Recipe.from_toml("out/recipe.toml")).batch(0).targets.any()


@pytest.mark.slow
@needs_proc
@pytest.mark.parametrize("victim", ["a worker", "the command"])
def test_no_process_waits_for_one_that_was_killed(cli, large, victim):
    command = [*COMMAND, *LARGE, "out", "--workers", "2"]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        wait_for(Path("out/shard-000001.bin").exists, process)
        os.kill(children(process.pid)[0] if victim == "a worker" else process.pid, signal.SIGKILL)
        _, error = process.communicate(timeout=60)  # the pipe ends only with the last worker
    assert ("A worker was killed" in error) == (victim == "a worker")
    cli.ok(*LARGE, "out", "--workers", 2)
    assert contents("out") == contents("one")
