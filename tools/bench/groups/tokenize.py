"""The command `tokenize` beside its library and datatrove, on the source of Python's library."""

import contextlib
import importlib.util
import io
import itertools
import json
import os
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from pipeline_data import TokenFile
from pipeline_data.cli.main import main

from ..checks import require
from ..contenders import RATE
from ..processes import in_a_process
from ..results import Case
from ..setting import Setting
from ..timing import in_turns, peak_megabytes

_DOCUMENT_CHARACTERS = 4000
_VERSION_1 = "tokenizers==1.0.1"
_EOT = "<|endoftext|>"
_TEMPLATE = (
    "{% for m in messages %}### {{ m.role }}\n{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}### assistant\n{% endif %}"
)


def cases(setting: Setting) -> Iterator[Case]:
    if not importlib.util.find_spec("tokenizers"):
        setting.skipped.append("The cases of tokenize need the package tokenizers, or --peers.")
        return
    num_documents = setting.size(10_000, 250)
    with setting.scratch() as folder:
        tokenizer = folder / "tokenizer.json"
        in_a_process(partial(train, tokenizer, num_documents))
        large = _write_input(folder, num_documents)

        yield _speed(setting, tokenizer, large)
        if setting.peers:
            # In a folder of its own, because it cannot train a tokenizer as the pinned one does.
            version_1 = folder / "version_1"
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", version_1, _VERSION_1], check=True, stdout=sys.stderr)
            # It encodes the first input in about the time that Python needs to start.
            huge = _write_input(folder, 20 * num_documents)
            yield _speed(setting, tokenizer, huge, version_1)
            yield _beside_datatrove(tokenizer, huge, version_1)
            yield _memory(tokenizer, [large, huge], version_1)
        else:
            setting.skipped.append("tokenize with tokenizers 1.0 and datatrove needs --peers.")
            yield _memory(tokenizer, [_write_input(folder, num_documents // 4), large])
        if importlib.util.find_spec("transformers") and not setting.quick:
            yield _chats(tokenizer, 2 * num_documents)
        else:
            setting.skipped.append("tokenize with chats needs transformers, and a full run.")


def _speed(setting: Setting, tokenizer: Path, path: Path, version_1: Path | None = None) -> Case:
    """`version_1` is the folder of a `tokenizers` that takes the place of the pinned one."""
    library = "encode_batch and ids" if version_1 else "encode_batch_fast"
    sides: dict[str, Callable[..., tuple[float, int]]]
    sides = {"tokenize": _command_seconds, library: _library_seconds}
    turns = in_turns(
        sides,
        setting.size(3, 1),
        lambda side, _: in_a_process(partial(side, tokenizer, path, version_1)),
    )
    counts = {tokens for side in turns.values() for _, tokens in side}
    require(len(counts) == 1, "tokenize and the library give different numbers of tokens")
    rates = {name: [n / seconds / 1e6 for seconds, n in turns[name]] for name in turns}
    title = f"Tokenizing {_size_of(path)} of JSON Lines" + ", tokenizers 1.0" * bool(version_1)
    return Case(title, RATE, rates).compare("tokenize", library, "percent", at_least=0.85)


def _beside_datatrove(tokenizer: Path, path: Path, version_1: Path) -> Case:
    """Each has the newest `tokenizers` with which it runs. One turn, since that takes minutes."""
    results = {
        "tokenize": in_a_process(partial(_command_seconds, tokenizer, path, version_1)),
        "datatrove": in_a_process(partial(_datatrove_seconds, tokenizer, path)),
    }
    require(len({n for _, n in results.values()}) == 1, "datatrove gives another number of tokens")
    rates = {name: [n / seconds / 1e6] for name, (seconds, n) in results.items()}
    case = Case(f"Tokenizing {_size_of(path)} beside datatrove", RATE, rates)
    return case.compare("tokenize", "datatrove", "times", at_least=3)


def _chats(tokenizer: Path, count: int) -> Case:
    template, path = tokenizer.with_name("template.jinja"), tokenizer.with_name("chats.jsonl")
    template.write_text(_TEMPLATE)
    with path.open("w") as file:
        for text in source_texts(count):
            turns = zip(
                ["user", "assistant"] * 2, range(0, _DOCUMENT_CHARACTERS, 1000), strict=True
            )
            messages = [{"role": role, "content": text[at : at + 1000]} for role, at in turns]
            file.write(json.dumps({"messages": messages}) + "\n")

    def rate(workers: int, _: int) -> float:
        options = ["--chat-template", str(template), "--workers", str(workers)]
        seconds, num_tokens = _command_seconds(tokenizer, path, None, options)
        return num_tokens / seconds / 1e6

    rates = in_turns({"1 worker": 1, "2 workers": 2}, 1, rate)
    case = Case(f"Tokenizing {_size_of(path)} of chats", RATE, rates)
    return case.compare("2 workers", "1 worker", "times", at_least=1.7)


def _memory(tokenizer: Path, paths: list[Path], version_1: Path | None = None) -> Case:
    peaks = {
        f"{_size_of(path)} of input": [
            in_a_process(partial(_peak_size, tokenizer, path, version_1))
        ]
        for path in paths
    }
    less, more = peaks
    case = Case("tokenize, peak resident size", "MB", peaks)
    return case.compare(more, less, "percent", at_most=1.25)


def source_texts(count: int) -> Iterator[str]:
    paths = itertools.cycle(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    texts = (path.read_text("utf-8", "replace") for path in paths)
    size = _DOCUMENT_CHARACTERS
    pieces = (text[at : at + size] for text in texts for at in range(0, len(text), size))
    return itertools.islice(pieces, count)


def train(path: Path, num_documents: int) -> None:
    """A byte-level BPE like GPT-2's, so that the benchmark needs no download."""
    import tokenizers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        source_texts(num_documents // 10), show_progress=False, special_tokens=[_EOT]
    )
    tokenizer.save(str(path))


def _write_input(folder: Path, num_documents: int) -> Path:
    path = folder / f"{num_documents}.jsonl"
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in source_texts(num_documents))
    return path


def _size_of(path: Path) -> str:
    two_digits = f"{path.stat().st_size / 1e6:.2g}"
    return f"{float(two_digits):g} MB"


def _library_seconds(tokenizer_path: Path, path: Path, version_1: Path | None) -> tuple[float, int]:
    """Only the calls on texts that are in memory count. Also returns the number of tokens."""
    if version_1:
        sys.path.insert(0, str(version_1))
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(str(tokenizer_path))
    encode = tokenizer.compile().encode_batch if version_1 else tokenizer.encode_batch_fast
    with path.open() as file:
        texts = [json.loads(line)["text"] for line in file]
    start = time.perf_counter()
    batches = (
        encode(texts[at : at + 1000], add_special_tokens=False) for at in range(0, len(texts), 1000)
    )
    num_tokens = sum(len(each.ids if version_1 else each) for batch in batches for each in batch)
    return time.perf_counter() - start, num_tokens


def _command_seconds(
    tokenizer: Path, path: Path, version_1: Path | None, options: Sequence[str] = ()
) -> tuple[float, int]:
    """The whole command counts, from the start of Python to the last fsync."""
    if version_1:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(version_1), *sys.path])
    with _arguments(tokenizer, path) as (arguments, out):
        command = [sys.executable, "-m", "pipeline_data", *arguments, *options]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        shards = [TokenFile(shard) for shard in out.glob("*.bin")]
        # The end-of-text token is 0, and the library adds none.
        return seconds, sum(int(np.count_nonzero(s.read(0, s.num_tokens))) for s in shards)


def _datatrove_seconds(tokenizer: Path, path: Path) -> tuple[float, int]:
    """Its defaults, but without the shuffle. The start of Python and its imports do not count."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    with tempfile.TemporaryDirectory(dir=path.parent) as out:
        steps = [
            JsonlReader(str(path.parent), glob_pattern=path.name, recursive=False),
            DocumentTokenizer(out, str(tokenizer), eos_token=_EOT, shuffle_documents=False),
        ]
        start = time.perf_counter()
        LocalPipelineExecutor(steps, logging_dir=f"{out}/logs").run()
        seconds = time.perf_counter() - start
        files = Path(out).glob("*.ds")
        return seconds, sum(int(np.count_nonzero(np.fromfile(file, "<u2"))) for file in files)


def _peak_size(tokenizer: Path, path: Path, version_1: Path | None) -> float:
    """Of the command's own process and of its largest worker, added."""
    if version_1:
        sys.path.insert(0, str(version_1))
    with _arguments(tokenizer, path) as (arguments, _), contextlib.redirect_stdout(io.StringIO()):
        require(main(arguments) == 0, "tokenize has failed")
    return peak_megabytes() + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6


@contextlib.contextmanager
def _arguments(tokenizer: Path, path: Path) -> Iterator[tuple[list[str], Path]]:
    with tempfile.TemporaryDirectory(dir=path.parent) as out:
        yield ["tokenize", str(path), "--out", out, "--tokenizer", str(tokenizer)], Path(out)
