from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import PipelineLoader, Recipe, Source, TokenStream, Topology

from ..corpora import counting_source, write_megatron

RECIPE = """
seq_len = 4
global_batch_size = 8
[[sources]]
name = "web"
paths = "web"
weight = 3
validation_tokens = 30
[[sources]]
name = "code"
paths = "code"
weight = 1
[[sources]]
name = "late"
paths = "late"
weight = 0
max_passes = {max_passes}
[[phases]]
start_step = 5
global_batch_size = 12
skip_steps = 2
[[phases]]
start_step = 9
weights = {{ web = 1, late = 1 }}
"""


@pytest.fixture
def stream(cli):
    for name, lengths in {"web": [103, 3, 211, 20], "code": [400], "late": [161]}.items():
        counting_source(".", name, lengths)
    Path("r.toml").write_text(RECIPE.format(max_passes=2))
    Path("endless.toml").write_text(RECIPE.replace("max_passes =", "#").format(max_passes=0))
    return TokenStream(Recipe.from_toml("r.toml"))


def test_the_plan_is_what_walking_through_the_run_finds(cli, stream):
    plan = cli.json("plan", "r.toml")
    assert plan["steps"] == plan["stream_steps"] == stream.num_steps == 22
    places = [stream.locate(step) for step in range(22)]
    assert [(p["start_step"], p["end_step"]) for p in plan["phases"]] == [(0, 5), (5, 9), (9, 22)]
    for phase in plan["phases"]:
        drawn = Counter(
            s for p in places[phase["start_step"] : phase["end_step"]] for s in p.source
        )
        assert [s["tokens_drawn"] for s in phase["sources"]] == [4 * drawn[i] for i in range(3)]
    assert [s["weight"] for s in plan["phases"][2]["sources"]] == [0.5, 0, 0.5]
    for index, source in enumerate(plan["sources"]):
        repeats = (n for n, p in enumerate(places) if p.pass_index[p.source == index].any())
        assert source["first_repeat_step"] == next(repeats, None)
        assert source["tokens_drawn"] == 4 * sum((p.source == index).sum() for p in places)
        assert source["passes"] == stream.samples_before(22)[source["name"]] / source["windows"]
    web = plan["sources"][0]
    assert (web["files"], web["tokens"], web["validation_tokens"]) == (4, 337, 30)
    assert (web["windows"], web["tail_tokens"]) == (25 + 50, 2 + 3 + 0)


def test_a_run_too_long_to_walk_through_is_planned(cli, stream):
    plan = cli.json("plan", "endless.toml", "--steps", "1e15")
    assert plan["tokens_drawn"] == 4 * (5 * 8 + (10**15 - 5) * 12)
    assert plan["stream_steps"] is None


def test_an_endless_run_is_planned_until_it_has_drawn_the_size_of_its_sources(cli, stream):
    steps = cli.json("plan", "endless.toml")["steps"]
    before, after = (sum(stream.samples_before(step).values()) for step in (steps - 1, steps))
    assert before < sum(stream.num_windows.values()) <= after


def test_more_steps_than_the_stream_has_are_a_fault(cli, stream):
    result = cli.run("plan", "r.toml", "--steps", 23)
    assert result.status == 1
    assert "'late' beyond max_passes=2" in result.err
    assert result.out.startswith("22 steps")


def test_the_table_marks_what_lies_after_the_run(cli, stream):
    lines = [" ".join(line.split()) for line in cli.ok("plan", "r.toml", "--steps", 5).split("\n")]
    assert "web 4 337 30 5 120 75.00% 75.00% 0.400 (step 8)" in lines
    assert "code 1 400 0 3 40 25.00% 25.00% 0.101 never" in lines
    assert "web 75% 120 0.400" in lines
    assert "The run ends before 2 more phases, from step 5 on." in lines


def test_a_layout_tells_what_each_pp_rank_reads(cli, stream):
    arguments = ["plan", "r.toml", "--pp", 4, "--micro-batch-size", 2]
    layout = cli.json(*arguments)["layout"]
    assert layout["divides"]
    reads = layout["batch_sizes"][1]["reads"]
    assert [rank["micro_batches"] for rank in reads["full"]] == [[0, 4], [1, 5], [2], [3]]
    assert [rank["micro_batches"] for rank in reads["min"]] == [[0, 4, 5], [1], [2], [3]]
    assert [rank["bytes"] for rank in reads["replicated"]] == [12 * 5 * 4] * 4
    assert "0 4 5 (120 bytes)" in cli.ok(*arguments)


def test_a_layout_must_divide_in_every_phase(cli, stream):
    plan = cli.json("plan", "r.toml", "--steps", 2, "--dp", 2, "--micro-batch-size", 4, status=1)
    assert not plan["layout"]["divides"]
    [problem] = plan["problems"]
    assert "From step 5 on: global_batch_size 12 is not a multiple" in problem


@pytest.mark.slow
def test_the_plot_names_every_source(cli, stream):
    cli.ok("plan", "r.toml", "--plot", "plan.svg")
    picture = Path("plan.svg").read_text()
    assert all(f"<!-- {word} -->" in picture for word in ("web", "code", "late", "passes"))
    assert "ends in .png" in cli.error("plan", "r.toml", "--plot", "plan.doc")


@pytest.mark.parametrize(("passes", "step"), [(1, None), (1.1, 2)])
def test_the_padding_of_a_last_step_is_no_repeat(cli, tmp_path, passes, step):
    counting_source(tmp_path, "web", [4 * 10 + 1])
    source = f'[[sources]]\nname = "web"\npaths = "web"\npasses = {passes}'
    Path("r.toml").write_text(f"seq_len = 4\nglobal_batch_size = 4\n{source}")
    assert cli.json("plan", "r.toml")["sources"][0]["first_repeat_step"] == step


def test_balance_gets_a_max_segments_of_its_own(cli):
    write_megatron("books", np.ones(64 * 500), lengths=[64] * 500)
    write_megatron("notes", np.ones(64 * 500), lengths=[2] * 16_000)
    weights = {"books": 31, "notes": 1}
    sources = [Source(name, name, weight=w, packing="whole") for name, w in weights.items()]
    recipe = Recipe(sources, seq_len=64, global_batch_size=2048)
    Path("r.toml").write_text(recipe.to_toml())
    plan = ["plan", "r.toml", "--dp", 2, "--micro-batch-size", 32, "--steps", 4]
    layout = cli.json(*plan)["layout"]
    room, topology = layout["balance"][0]["max_segments"], Topology(dp_size=2)
    options = {"micro_batch_size": 32, "balance": True, "end_step": 4}
    with PipelineLoader(TokenStream(recipe), topology, **options) as loader:
        most = max(batch.cu_seqlens.shape[1] - 1 for batch in loader)
    assert layout["max_segments"] < most <= room and f"with it try {room}" in cli.ok(*plan)
