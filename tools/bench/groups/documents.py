"""Shuffled documents beside Megatron's, and finding documents and their steps."""

import contextlib
import io
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline_data import Recipe, Source, TokenStream
from pipeline_data.cli.main import main

from ..checks import check_rows, require
from ..contenders import RATE, STREAM, StreamCalls, race, work_of
from ..corpus import EOT, LARGEST_ID, SEQ_LEN, STEP_ROWS, Corpus
from ..processes import costs
from ..results import Case
from ..setting import Setting
from ..timing import Cost, cost_of, in_turns
from .start import megatron_start

_DOCUMENT_TOKENS = 100
_MEGATRON, _FIRST = "megatron-core", "megatron-core, first start"
_RUN_STEPS = 10**7
_BLOCK_BYTES = 2**19


def cases(setting: Setting) -> Iterator[Case]:
    count = setting.size(10**7, 10**5)
    options = {"dtype": "uint16", "document_tokens": _DOCUMENT_TOKENS, "is_log_normal": True}
    if not setting.peers:
        setting.skipped.append("Megatron's shuffled documents need --peers.")
    with setting.corpus(4, count * _DOCUMENT_TOKENS // SEQ_LEN, **options) as corpus:
        yield from _start(setting, corpus, count)
        yield setting.apart(partial(_rate, setting, corpus, count))
        yield _steps_of(corpus, count)
        yield _find(setting, corpus, count)


def _recipe(corpus: Corpus, **options: Any) -> Recipe:
    source = Source("all", corpus.paths, **options)
    return Recipe([source], seq_len=SEQ_LEN, global_batch_size=STEP_ROWS, eot_token_id=EOT)


def _start(setting: Setting, corpus: Corpus, count: int) -> Iterator[Case]:
    jobs = {STREAM: partial(_our_start, corpus)}
    if setting.peers:
        cache, one_pass = corpus.paths[0].with_name("first-cache"), corpus.num_steps * STEP_ROWS
        jobs[_FIRST] = partial(megatron_start, corpus, cache, one_pass * 9 // 10, is_first=True)
    title = f"Shuffled windows of {count:,} documents, first batch"
    duration, memory = costs(title, jobs, setting.size(3, 1))
    yield duration.compare(STREAM, _FIRST, "fraction", at_most=1)
    turns = {name: [mb * 1e6 / count for mb in own] for name, own in memory.turns.items()}
    yield Case(memory.title, "bytes a document", turns).hold(STREAM, at_most=24)


def _our_start(corpus: Corpus) -> Cost:
    recipe = _recipe(corpus, shuffle="documents")
    cost, batch = cost_of(lambda: TokenStream(recipe).batch(0, range(8)))
    check_rows({name: getattr(batch, name) for name in batch.fields}, None)
    return cost


def _rate(setting: Setting, corpus: Corpus, count: int) -> Case:
    work = work_of(corpus, corpus.stream(), 8)
    ours = StreamCalls(work, TokenStream(_recipe(corpus, shuffle="documents")))
    ours.has_own_order = True
    others = []
    if setting.peers:
        from .. import peers

        others.append(peers.MegatronCore(work))
    turns = race([ours, *others], setting.size(9, 2), 8)
    case = Case(f"Shuffled windows of {count:,} documents, warm, 8 rows a call", RATE, turns)
    return case.compare(STREAM, _MEGATRON, "times", at_least=4)


def _steps_of(corpus: Corpus, count: int) -> Case:
    turns: dict[str, list[float]] = {}
    for packing in ("windows", "best_fit"):
        stream = TokenStream(_recipe(corpus, packing=packing))
        num_passes = _RUN_STEPS * STEP_ROWS / stream.num_windows["all"]
        end_step = round(_RUN_STEPS * min(1, 6000 / num_passes))  # a quick run has too many
        for number in range(count // 10, count // 2, count // 10):
            start = time.perf_counter()
            places = stream.steps_of("all", number, end_step=end_step)
            seconds = time.perf_counter() - start
            turns.setdefault(packing, []).append(1e3 * seconds / min(num_passes, 6000))
            step, row = places[-1]
            require(number in stream.documents(step, [row]).document, "steps_of is wrong")
    case = Case(f"steps_of, {_RUN_STEPS:,} steps of shuffled rows", "ms a pass", turns)
    return case.hold("windows", at_most=1).hold("best_fit", at_most=1)


def _find(setting: Setting, corpus: Corpus, count: int) -> Case:
    """The corpus's ids count up, so a text is put into it that occurs once."""
    folder, ids = corpus.paths[0].parent, [9000, 17, 40_000, 512, 31_000, 77, 2048, 1234]
    vocabulary = {f"\u2581w{number}": number for number in range(LARGEST_ID + 1)}
    space = {"type": "Metaspace", "replacement": "\u2581"}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "\u2581w0"}
    definition = {"model": model, "pre_tokenizer": space, "decoder": space}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "recipe.toml").write_text(_recipe(corpus).to_toml())
    stream = TokenStream(_recipe(corpus))
    planted = next(
        d for n in range(count // 2, count) if (d := stream.document("all", n)).length > 9
    )
    with open(planted.path, "r+b") as file:
        file.seek(2 * planted.offset)
        file.write(np.array(ids, corpus.dtype).tobytes())
    text = " ".join(f"w{number}" for number in ids)
    arguments = ["find", folder / "recipe.toml", "--tokenizer", folder / "tokenizer.json", "--json"]

    def find() -> None:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main([*map(str, arguments), "--text", text])
        found = [own["document"] for own in json.loads(output.getvalue())["documents"]]
        require(found == [planted.number], "find has not found its text, or only that")

    def read(threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(_read, corpus.paths))

    def rate(work: partial[None], _: int) -> float:
        start = time.perf_counter()
        work()
        return (
            len(corpus.paths) * corpus.file_windows * SEQ_LEN / (time.perf_counter() - start) / 1e6
        )

    def from_disk(work: partial[None], turn: int) -> float:
        corpus.flush()
        corpus.evict()
        return rate(work, turn)

    works = {"find --text": partial(find), "reading": partial(read, 4)}
    turns = {
        f"{name}, warm": own for name, own in in_turns(works, setting.size(5, 1), rate).items()
    }
    cold = in_turns(works, setting.size(3, 1), from_disk)
    case = Case(f"Finding a text in {count:,} documents", RATE, turns | cold)
    case.compare("find --text", "reading", "percent", at_least=0.5)
    return case.compare("find --text, warm", "reading, warm", "percent", at_least=0.5)


def _read(path: Path) -> None:
    block = bytearray(_BLOCK_BYTES)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(block):
            pass
