"""One of everything that has a state. Records rest on these settings, so they must not change."""

import gzip
import itertools
import json

import numpy as np

from pipeline_data import (
    BaseSourceAdapter,
    DistributedSamplerChunkByNode,
    JsonlSourceAdapter,
    Phase,
    PipelineLoader,
    PPRankOwnedSampler,
    SequentialSourceAdapter,
    SourceContext,
    SourceDataset,
    StatelessResumableDistributedSampler,
    TransposedLoader,
    WeightedSourceAdapter,
)
from pipeline_data.cli.main import main
from tests.corpora import counting_source, stream_of
from tests.samplers.resuming import stateful_loader

ITEMS_BEFORE, ITEMS_AFTER = 5, 12
DOCUMENTS = [f"Document {number}: a café, {'and snow ' * number}" for number in range(6)]


def stream(folder, split="train"):
    return stream_of(
        counting_source(folder, "web", [301, 250], weight=0.7, validation_tokens=230),
        counting_source(folder, "code", [99], 1000, weight=0.3),
        split=split,
        seed=3,
        eot_token_id=77,
        phases=[Phase(2, global_batch_size=4, skip_steps=1), Phase(9, weights={"code": 1})],
    )


def pipeline_loader(folder, split="train"):
    return PipelineLoader(stream(folder, split), micro_batch_size=2)


def transposed_loader(_):
    dataset = [{"index": index} for index in range(200)]
    sampler = PPRankOwnedSampler(_resumable(permutation="keyed"), {0, 1}, 2, 2)
    return TransposedLoader(
        stateful_loader(dataset, batch_size=2, sampler=sampler), None, micro_batch_num=2
    )


def _resumable(**options):
    return StatelessResumableDistributedSampler(range(101), 2, 1, 100, **options)


def _chunked(_):
    parts = [range(15), range(17), range(16)]
    return DistributedSamplerChunkByNode(
        range(48), parts, [True, False, True], node_rank=1, node_number=2
    )


def _jsonl(folder, encoding="utf-8", ending="\n", pack=bytes):
    """Each file has a byte-order mark, which its offsets count."""
    paths = [folder / f"{encoding}-{number}.jsonl" for number in range(2)]
    for number, path in enumerate(paths):
        records = ({"text": f"雪 {number} 😀 {line}"} for line in range(8))
        lines = [json.dumps(record, ensure_ascii=False) + ending for record in records]
        path.write_bytes(pack("".join(["\ufeff", *lines]).encode(encoding)))
    return JsonlSourceAdapter(paths, shuffle=True)


def _gzip(data):
    """Not compressed, because a state holds the sizes of its files, whichever zlib wrote them."""
    return b"".join(gzip.compress(part, compresslevel=0) for part in (data[:33], data[33:]))


def _children(folder):
    return {"a": _jsonl(folder), "b": _jsonl(folder, "utf-16-le")}


MAKERS = {
    "PipelineLoader": pipeline_loader,
    "PipelineLoader, validation": lambda folder: pipeline_loader(folder, "validation"),
    "TransposedLoader": transposed_loader,
    "resumable sampler": lambda _: _resumable(),
    "resumable sampler, keyed, with an offset": lambda _: _resumable(
        permutation="keyed", start_global_offset_samples=140, num_samples=30
    ),
    "sampler by node": _chunked,
    "owned sampler over a base with a state": lambda _: PPRankOwnedSampler(_resumable(), {1}, 2, 3),
    "owned sampler over a base without one": lambda _: PPRankOwnedSampler(range(99), {0, 2}, 2, 3),
    "JSON Lines": _jsonl,
    "JSON Lines, CRLF, gzip": lambda folder: _jsonl(folder, ending="\r\n", pack=_gzip),
    "JSON Lines, UTF-16": lambda folder: _jsonl(folder, "utf-16-be", "\r\n"),
    "JSON Lines, UTF-32, gzip": lambda folder: _jsonl(folder, "utf-32-le", pack=_gzip),
    "sequential adapter": lambda folder: SequentialSourceAdapter(_children(folder)),
    "weighted adapter": lambda folder: WeightedSourceAdapter(_children(folder), {"a": 2, "b": 1}),
    "SourceDataset": lambda folder: SourceDataset(_jsonl(folder), rank=0, world_size=1, seed=4),
}


def items_and_state(value, count, state=None):
    """The next `count` items of a loader, sampler or adapter, and its state after them."""
    if isinstance(value, BaseSourceAdapter):
        context = SourceContext(epoch=1, rank=0, world_size=1, worker_id=0, num_workers=0, seed=0)
        samples = list(itertools.islice(value.iter_samples(context, state=state), count))
        return [sample["text"] for sample in samples], samples[-1]["_adapter_state"]
    if state is not None:
        value.load_state_dict(state)
    if hasattr(value, "set_epoch"):
        value.set_epoch(1)
    items = iter(value)  # kept, so that the state is taken inside the loop
    return [_plain(item) for item in itertools.islice(items, count)], value.state_dict()


def _plain(item):
    if hasattr(item, "input_ids"):
        return item.input_ids[:, 0].tolist()
    if isinstance(item, list):
        return np.concatenate([micro_batch["index"] for micro_batch in item]).tolist()
    return item


def tokenize(folder, documents):
    """Run the command, and return its status and the files of its folder, in hexadecimal."""
    (folder / "in.jsonl").write_text("".join(json.dumps({"text": d}) + "\n" for d in documents))
    status = main(["tokenize", folder / "in.jsonl", "--out", folder / "out", "--shard-bytes", "50"])
    return status, {path.name: path.read_bytes().hex() for path in sorted(folder.glob("out/[!.]*"))}
