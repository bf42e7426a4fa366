"""Rows of whole documents: how well they are packed, how quickly, and how soon."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from pipeline_data import TokenStream

from ..checks import require
from ..contenders import STREAM
from ..corpus import EOT, SEQ_LEN, STEP_ROWS, Corpus
from ..processes import costs
from ..results import Case
from ..setting import Setting
from ..timing import Cost, cost_of

_OLMO, _BEST_FIT, _WHOLE = (
    "OLMo-core",
    {"packing": "best_fit"},
    {"packing": "whole", "overlong": "split"},
)


def cases(setting: Setting) -> Iterator[Case]:
    if not setting.peers:
        setting.skipped.append("OLMo-core's packed dataset needs --peers.")
    with setting.corpus(is_log_normal=True) as corpus:
        stream = corpus.stream(**_BEST_FIT)
        shares = {"padding": [_padding(corpus, sum(stream.num_windows.values()))]}
        shares["cut, of the documents that fit"] = [_cut_documents(corpus, stream)]
        case = Case("best_fit, a whole pass", "%", shares)
        yield case.hold("padding", at_most=0.5).hold("cut, of the documents that fit", at_most=1)
    yield from _starts(setting)


def _padding(corpus: Corpus, num_rows: int) -> float:
    num_tokens = len(corpus.paths) * (corpus.file_windows * SEQ_LEN + 1)
    return 100 * (1 - num_tokens / (num_rows * SEQ_LEN))


def _cut_documents(corpus: Corpus, stream: TokenStream) -> float:
    """Found from the delimiters in the files, and the pieces of every row."""
    steps = range(-(-sum(stream.num_windows.values()) // STEP_ROWS))
    _, files, offsets, _ = np.hstack([stream.pieces(step) for step in steps])
    num_cut = num_fitting = 0
    for file, tokens in enumerate(corpus.memory_maps()):
        bounds = np.append(0, np.flatnonzero(tokens == EOT) + 1)
        fits, inner_starts = (
            np.diff(bounds) <= SEQ_LEN,
            np.setdiff1d(offsets[files == file], bounds),
        )
        num_cut += int(fits[np.unique(np.searchsorted(bounds, inner_starts)) - 1].sum())
        num_fitting += int(fits.sum())
    return 100 * num_cut / num_fitting


def _starts(setting: Setting) -> Iterator[Case]:
    few, many = setting.size(30_000, 10_000), setting.size(10**6, 30_000)
    options = {"dtype": "uint16", "is_log_normal": True}
    with (
        setting.corpus(4, few * 900 // SEQ_LEN, **options) as small,
        setting.corpus(4, many * 900 // SEQ_LEN, **options) as large,
        setting.scratch() as folder,
    ):
        corpora = {f"{few:,} documents": small, f"{many:,} documents": large}
        jobs = {name: partial(_our_start, own, _BEST_FIT) for name, own in corpora.items()}
        for case in costs("best_fit, first batch", jobs, setting.size(11, 1)):
            first, last = corpora
            yield case.compare(last, first, "times", at_most=1.5)

        jobs = {STREAM: partial(_our_start, large, _WHOLE)}
        paddings = {STREAM: [_padding(large, sum(large.stream(**_WHOLE).num_windows.values()))]}
        if setting.peers:
            from .. import peers

            jobs[_OLMO] = partial(_olmo_start, large, folder)
            paddings[_OLMO] = [_padding(large, len(peers.olmo_packed_dataset(large, folder)))]
        duration, _ = costs(f"whole, first batch of {many:,} documents", jobs, setting.size(3, 1))
        yield duration.compare(STREAM, _OLMO, "fraction", at_most=1 / 50)
        case = Case("whole, padding", "%", paddings)
        yield case.hold(STREAM, at_most=paddings[_OLMO][0] + 0.5) if setting.peers else case


def _our_start(corpus: Corpus, options: dict[str, str]) -> Cost:
    cost, batch = cost_of(lambda: corpus.stream(**options).batch(0, range(8)))
    require(batch.input_ids is not None and batch.input_ids.any(axis=1).all(), "a row is empty")
    return cost


def _olmo_start(corpus: Corpus, folder: Path) -> Cost:
    from .. import peers

    with tempfile.TemporaryDirectory(dir=folder) as empty:
        return cost_of(lambda: peers.olmo_packed_dataset(corpus, Path(empty))[0])[0]
