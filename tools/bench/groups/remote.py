"""Reading from object storage, with 50 ms for each request: rates, traffic and waiting."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from pipeline_data import PipelineLoader, TokenStream
from pipeline_data.storage.urls import Options
from tools.servers.proxy import AtRandom

from ..bucket import NAME, Bucket, have_same_targets, recipe_of, served_bucket
from ..checks import Fields, require
from ..contenders import LOADER, RATE, Contender, Work, check_all, steps_of_turn, work_of
from ..corpus import STEP_ROWS, Corpus, write_corpus
from ..results import Case
from ..setting import Setting
from ..timing import in_turns
from .remote_start import opening, resuming

BARE = "bare obstore loop"

_TITLE = "Object storage"
HEADLINE = f"{_TITLE}, 128 rows a step"
_TRAINER_SECONDS, _TRAINER_ROWS = 0.5, 32
_OLMO_THREADS = (16, 64, 128)


def cases(setting: Setting) -> Iterator[Case]:
    with served_bucket(setting) as bucket:
        corpus = write_corpus(bucket.new_folder("web"), 16, setting.size(4096, 256))  # of 64 MiB
        corpus.flush()
        yield from bucket.apart(partial(_reading, setting, corpus, bucket))
        yield from resuming(setting, corpus, bucket)
        yield opening(setting, bucket)


def _reading(setting: Setting, corpus: Corpus, bucket: Bucket) -> list[Case]:
    stream = TokenStream(recipe_of(corpus, bucket))
    work = work_of(corpus, stream, STEP_ROWS)
    return [
        *_rates(setting, work, stream, bucket),
        _packed_requests(setting, corpus, bucket),
        _waiting(setting, corpus, bucket),
    ]


class _LoaderSteps(Contender):
    name = LOADER

    def __init__(self, work: Work, stream: TokenStream) -> None:
        super().__init__(work)
        self._make = partial(PipelineLoader, stream, micro_batch_size=8, fields=work.fields)

    def calls(self, steps: range) -> Iterator[Any]:
        yield from self._make(start_step=steps.start, end_step=steps.stop)


class _BareLoop(Contender):
    """The same conditional requests, as many at once as our default. It makes no batch."""

    name = BARE

    def __init__(self, work: Work, bucket: Bucket) -> None:
        from obstore.store import S3Store

        super().__init__(work)
        self._store = S3Store(NAME, client_options={"allow_http": True})
        self._keys = [bucket.key_of(path) for path in work.corpus.paths]
        self._etags = [self._store.head(key)["e_tag"] for key in self._keys]
        self._pool = ThreadPoolExecutor(Options().max_requests)

    def calls(self, steps: range) -> Iterator[Any]:
        places = self.work.places(steps).tolist()

        def windows() -> Iterator[Any]:
            yield from self._pool.map(self._get, places)

        return windows()

    def _get(self, place: list[int]) -> Any:
        file, start = place[0], place[1] * np.dtype(self.work.corpus.dtype).itemsize
        span = start, start + self.work.corpus.window_bytes
        options: Any = {"range": span, "if_match": self._etags[file]}
        return self._store.get(self._keys[file], options=options).bytes()

    def fields_of(self, result: Any) -> Fields:
        return {"input_ids": np.frombuffer(result, self.work.corpus.dtype)[None, :-1]}


def _rates(setting: Setting, work: Work, stream: TokenStream, bucket: Bucket) -> Iterator[Case]:
    contenders = [_LoaderSteps(work, stream), _BareLoop(work, bucket)]
    check_all(contenders)
    num_steps = setting.size(32, 2)
    rows = num_steps * STEP_ROWS

    def measure(contender: Contender, turn: int) -> list[float]:
        steps = steps_of_turn(work, turn + 2, num_steps)
        bucket.traffic()
        start = time.process_time()
        rate = contender.rate(steps)
        microseconds = (time.process_time() - start) * 1e6 / rows
        requests, num_bytes = bucket.traffic()
        return [rate, microseconds, requests / rows, num_bytes / rows / work.corpus.window_bytes]

    turns = in_turns({each.name: each for each in contenders}, setting.size(5, 1), measure)
    rates, times, requests, traffic = (
        {name: [turn[column] for turn in turns[name]] for name in turns} for column in range(4)
    )
    case = Case(HEADLINE, RATE, rates)
    case.compare(LOADER, BARE, "percent", at_least=0.8)
    if setting.peers:
        _add_olmo_core(case, setting, work, bucket)
    yield case
    yield Case(f"{_TITLE}: processor time", "µs a window", times)
    yield Case(f"{_TITLE}: requests", "a window", requests).hold(LOADER, at_most=1)
    yield Case(f"{_TITLE}: bytes fetched", "per byte needed", traffic).hold(LOADER, at_most=1.01)


def _add_olmo_core(case: Case, setting: Setting, work: Work, bucket: Bucket) -> None:
    from ..remote_peers import OlmoCoreLoader

    def rates(threads: int | None) -> list[float]:
        with setting.scratch() as folder:
            peer = OlmoCoreLoader(work, bucket, threads, folder)
            check_all([peer])
            steps = range(setting.size(16, 2) if threads else 2)
            return [peer.rate(steps) for _ in case.turns[LOADER]]

    default = "OLMo-core, default threads"
    case.turns[default] = rates(None)
    tried = {threads: rates(threads) for threads in _OLMO_THREADS}
    bucket.wait_until_quiet()
    best = max(tried, key=lambda threads: np.median(tried[threads]))
    case.turns[f"OLMo-core, at its best ({best} threads)"] = tried[best]
    case.compare(LOADER, default, "times", at_least=5)


def _packed_requests(setting: Setting, corpus: Corpus, bucket: Bucket) -> Case:
    """In the first step of a new stream, so that next to nothing of an index is remembered."""
    turns = {}
    for packing, options in {"best_fit": {}, "whole": {"overlong": "split"}}.items():
        rows = setting.size(STEP_ROWS, 16)
        local, remote = (
            TokenStream(recipe_of(corpus, place, rows, packing=packing, **options))
            for place in (None, bucket)
        )
        bucket.traffic()
        (batch,) = PipelineLoader(remote, micro_batch_size=8, end_step=1)
        requests, _ = bucket.traffic()
        require(have_same_targets(batch, local.batch(0)), f"{packing} rows differ")
        turns[packing] = [(requests - len(local.pieces(0).row)) / rows]
    case = Case(f"{_TITLE}, packed rows: requests beyond one a piece", "a row", turns)
    return case.hold("best_fit", at_most=4).hold("whole", at_most=4)


def _waiting(setting: Setting, corpus: Corpus, bucket: Bucket) -> Case:
    """From the first batch on. The trainer sleeps, as one does that waits for its GPU."""
    stream = TokenStream(recipe_of(corpus, bucket, _TRAINER_ROWS))
    rules = {"no faults": None, "1 request in 100 takes 2 s": AtRandom({"slow": 0.01})}
    num_steps = setting.size(60, 2)
    last = TokenStream(recipe_of(corpus, None, _TRAINER_ROWS)).batch(num_steps)
    case = Case(f"{_TITLE}, steps of 500 ms and 32 rows: the trainer waits", "% of the time", {})
    for name, rule in rules.items():
        bucket.spoil(rule)
        with PipelineLoader(stream, micro_batch_size=8, end_step=num_steps + 1) as loader:
            batches, waited = iter(loader), 0.0
            next(batches)
            for _ in range(num_steps):
                time.sleep(_TRAINER_SECONDS)
                start = time.perf_counter()
                batch = next(batches)
                waited += time.perf_counter() - start
        require(have_same_targets(batch, last), "the trainer's last batch is wrong")
        case.turns[name] = [100 * waited / (waited + num_steps * _TRAINER_SECONDS)]
        case.hold(name, at_most=1)
    bucket.spoil(None)
    return case
