"""What transforms cost the loader, and fill-in-the-middle with a tokenizer beside Megatron's."""

import importlib.util
import itertools
import runpy
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from pipeline_data import (
    Exclude,
    FillInTheMiddle,
    MaskRepeats,
    Recipe,
    Source,
    TokenStream,
)

from ..checks import require
from ..contenders import FOUR_FIELDS, RATE, work_of
from ..corpus import EOT, LARGEST_ID, SEQ_LEN, STEP_ROWS, STEP_TOKENS, Corpus, write_index
from ..loaders import LoaderSteps
from ..processes import in_a_process
from ..results import Case
from ..setting import Setting
from ..timing import in_turns
from .tokenize import source_texts, train

_SENTINELS = LARGEST_ID + 1, LARGEST_ID + 2, LARGEST_ID + 3
_WITH_TRAINING = "megatron-core==0.21.0"  # its wheel has gpt_fim_dataset.py


def cases(setting: Setting) -> Iterator[Case]:
    with setting.corpus() as corpus:
        yield setting.apart(partial(_loader_rates, setting, corpus))
    yield _long_list(setting)
    if importlib.util.find_spec("tokenizers") and not setting.quick:
        yield setting.apart(partial(_with_a_tokenizer, setting))
    else:
        setting.skipped.append(
            "Fill-in-the-middle with a tokenizer needs tokenizers and a full run."
        )


def _stream(paths: Any, *transforms: Any, eot: int = EOT) -> TokenStream:
    source = Source("all", paths, transforms=transforms)
    recipe = Recipe([source], seq_len=SEQ_LEN, global_batch_size=STEP_ROWS, eot_token_id=eot)
    return TokenStream(recipe)


def _loader_rates(setting: Setting, corpus: Corpus) -> Case:
    plain = _stream(corpus.paths)
    listed = range(0, plain.corpus.documents[0].count, 300)
    transforms = Exclude(listed), FillInTheMiddle(*_SENTINELS), MaskRepeats()
    streams = {"plain": plain} | {type(t).__name__: _stream(corpus.paths, t) for t in transforms}
    work = replace(work_of(corpus, plain, STEP_ROWS, FOUR_FIELDS), clock=time.process_time)
    loaders = {name: LoaderSteps(work, stream) for name, stream in streams.items()}
    steps = range(setting.turn_steps)
    turns = in_turns(loaders, setting.turns, lambda loader, _: loader.rate(steps))
    for name in ("Exclude", "FillInTheMiddle"):
        (counter,) = streams[name].changes.counters
        require(loaders[name].loader.stats[counter], f"{counter} has done nothing")
    case = Case("PipelineLoader with a transform, 128 rows a step", RATE, turns)
    for name in list(streams)[1:]:
        case.compare(name, "plain", "percent", at_least=0.7)
    return case


def _long_list(setting: Setting) -> Case:
    count = setting.size(10**7, 10**5)
    with setting.corpus(4, 2 * count * 8 // SEQ_LEN, dtype="uint16", document_tokens=8) as corpus:
        folder, total = corpus.paths[0].parent, _stream(corpus.paths).corpus.documents[0].count
        numbers = np.sort(np.random.default_rng(0).choice(total, count, replace=False))
        np.save(folder / "list.npy", numbers)
        (folder / "list.txt").write_text("\n".join(map(str, numbers.tolist())))

        def seconds(transforms: list[Exclude], _: int) -> float:
            start = time.perf_counter()
            _stream(corpus.paths, *transforms).batch(0, range(8))
            return time.perf_counter() - start

        lists = {name: [Exclude(folder / name)] for name in ("list.npy", "list.txt")}
        turns = in_turns({"none": [], **lists}, setting.size(3, 1), seconds)
    added = {name: np.subtract(turns[name], turns["none"]).tolist() for name in lists}
    case = Case(f"Added to the start by excluding {count:,} documents", "s", added)
    return case.hold("list.npy", at_most=1).hold("list.txt", at_most=1)


def _with_a_tokenizer(setting: Setting) -> Case:
    import tokenizers

    with setting.scratch() as folder:
        if not (path := setting.tokenizer):
            in_a_process(partial(train, path := folder / "tokenizer.json", 10_000))
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        eot, size = tokenizer.token_to_id("<|endoftext|>"), tokenizer.get_vocab_size()
        assert eot is not None, "the tokenizer lacks <|endoftext|>"
        documents = [[*own.ids, eot] for own in tokenizer.encode_batch(list(source_texts(2000)))]
        tokens = np.fromiter(itertools.chain(*documents), np.int32)
        tokens.tofile(data := folder / "code.bin")
        write_index(data.with_suffix(".idx"), np.cumsum([*map(len, documents)]), tokens.dtype)
        stream = _stream(data, FillInTheMiddle(size, size + 1, size + 2, tokenizer=path), eot=eot)
        sides: dict[str, Callable[[int], Any]] = {
            "TokenStream": lambda s: stream.batch(s).input_ids
        }
        if setting.peers:
            corpus = Corpus((data,), "int32", (len(tokens) - 1) // SEQ_LEN, SEQ_LEN)
            sides["Megatron"] = _megatrons(corpus, tokenizer, [size, size + 1, size + 2, eot, eot])
        else:
            setting.skipped.append("Megatron's fill-in-the-middle needs --peers.")

        def rate(side: Callable[[int], Any], step: int) -> float:
            start = time.process_time()  # ours encodes in several threads
            require(np.count_nonzero(side(step) == size) > STEP_ROWS, "few segments are rearranged")
            return STEP_TOKENS / (time.process_time() - start) / 1e6

        case = Case(
            "Fill-in-the-middle with a tokenizer, by processor time", RATE, in_turns(sides, 3, rate)
        )
    return case.compare("TokenStream", "Megatron", "times", at_least=1)


def _megatrons(corpus: Corpus, tokenizer: Any, ids: list[int]) -> Callable[[int], Any]:
    """Its class from a newer wheel, over the pinned release. Only its tokens are asked for."""
    from .. import peers

    folder = corpus.paths[0].parent
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]
    pip += ["--ignore-requires-python", "--target", str(folder / "wheel"), _WITH_TRAINING]
    subprocess.run(pip, check=True, stdout=sys.stderr)
    kind = runpy.run_path(str(next(Path(folder).rglob("gpt_fim_dataset.py"))))["GPTFIMDataset"]
    peers.join_a_world_of_one()
    blend = peers.megatron_dataset(corpus, 3 * STEP_ROWS, folder / "cache")
    plain = getattr(blend, "datasets", [blend])[0]
    config = replace(plain.config)
    calls = SimpleNamespace(
        tokens_to_ids=lambda _: ids,
        ids_to_text=lambda tokens, **_: tokenizer.decode(tokens.tolist()),
        text_to_ids=lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
    )
    config.tokenizer = SimpleNamespace(**vars(config.tokenizer), _tokenizer=calls)
    vars(config).update(dict.fromkeys(["fim_fragment_rate", "fim_split_sample", "fim_no_prefix"]))
    names = dict.fromkeys(["prefix", "middle", "suffix", "pad", "eod"])
    vars(config).update(fim_rate=0.5, fim_spm_rate=0.5, fim_extra_tokens=names)
    arguments = (
        plain.dataset,
        plain.dataset_path,
        plain.indices,
        plain.num_samples,
        plain.index_split,
    )
    query = kind(*arguments, config)._query_document_sample_shuffle_indices  # noqa: SLF001
    return lambda step: np.stack([query(step * STEP_ROWS + row)[0] for row in range(STEP_ROWS)])
