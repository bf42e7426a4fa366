"""Other loaders, each with the quickest settings that we found. docs/benchmark.md lists them."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .checks import Fields, require
from .contenders import Contender, Work
from .corpus import EOT, LARGEST_ID, SEQ_LEN, STEP_ROWS, Corpus

with warnings.catch_warnings(action="ignore"):  # of GPU libraries that they miss
    import grain
    import turboloader
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from olmo_core.data import LongDocStrategy, NumpyFSLDataset, NumpyPackedFSLDataset

logging.getLogger("megatron").setLevel(logging.ERROR)
torch.set_num_threads(1)


class _Peer(Contender):
    has_own_order = True

    def calls(self, steps: range) -> Iterator[Any]:
        size = self.work.call_rows
        firsts = range(steps.start * STEP_ROWS, steps.stop * STEP_ROWS, size)
        return (self.batch(range(first, first + size)) for first in firsts)

    def batch(self, samples: range) -> Any:
        raise NotImplementedError

    def fields_of(self, result: Any) -> Fields:
        return dict(result)


class _Windows:
    """The source that Grain leaves to its users."""

    def __init__(self, corpus: Corpus) -> None:
        self._maps, self._file_windows = corpus.memory_maps(), corpus.file_windows

    def __len__(self) -> int:
        return len(self._maps) * self._file_windows

    def __getitem__(self, index: int) -> NDArray[Any]:
        file, window = divmod(index, self._file_windows)
        return self._maps[file][window * SEQ_LEN : (window + 1) * SEQ_LEN + 1]


def _three_fields(windows: NDArray[Any]) -> Fields:
    segment_ids = np.zeros((len(windows), SEQ_LEN), np.int32)
    np.cumsum(windows[:, :-2] == EOT, axis=1, dtype=np.int32, out=segment_ids[:, 1:])
    return {
        "input_ids": windows[:, :-1].astype(np.int64),
        "targets": windows[:, 1:].astype(np.int64),
        "segment_ids": segment_ids,
    }


class Grain(_Peer):
    name = "Grain"

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        windows = grain.MapDataset.source(_Windows(work.corpus)).shuffle(seed=0)
        self._batches = windows.batch(work.call_rows, batch_fn=np.stack).map(_three_fields)

    def batch(self, samples: range) -> Any:
        return self._batches[samples.start // len(samples)]


class TurboLoader(_Peer):
    """It reads one file, at random offsets."""

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.name = f"turboloader, {work.call_rows} rows a batch"
        tokens = work.corpus.memory_maps()[0]
        self._loader = turboloader.TokenDataLoader(tokens, SEQ_LEN, work.call_rows)

    def calls(self, steps: range) -> Iterator[Any]:
        self._loader.steps_per_epoch = len(steps) * STEP_ROWS // self.work.call_rows
        self._loader.set_epoch(steps.start)
        return (batch for batch in self._loader)

    def fields_of(self, result: Any) -> Fields:
        return dict(zip(self.work.fields, result, strict=True))


class OlmoCore(_Peer):
    name = "OLMo-core"

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._dataset = NumpyFSLDataset(
            *map(str, work.corpus.paths),
            sequence_length=SEQ_LEN,
            pad_token_id=LARGEST_ID + 1,
            eos_token_id=EOT,
            vocab_size=LARGEST_ID + 2,
            dtype=np.uint32,
            generate_doc_lengths=True,
        )
        self._order = np.random.default_rng(0).permutation(len(self._dataset)).tolist()

    def batch(self, samples: range) -> Any:
        items = [self._dataset[self._order[sample]] for sample in samples]
        return {
            "input_ids": torch.stack([item["input_ids"] for item in items]),
            "doc_lens": [item["doc_lens"] for item in items],
        }

    def fields_of(self, result: Any) -> Fields:
        segments = [
            np.arange(len(lengths)).repeat(lengths.numpy()) for lengths in result["doc_lens"]
        ]
        return {"input_ids": result["input_ids"], "segment_ids": np.stack(segments)}


def olmo_packed_dataset(corpus: Corpus, work_dir: Path) -> Any:
    """Prepared: it packs each file in a process of its own, and writes the result down."""
    dataset = NumpyPackedFSLDataset(
        *map(str, corpus.paths),
        sequence_length=SEQ_LEN,
        pad_token_id=LARGEST_ID + 1,
        eos_token_id=EOT,
        vocab_size=LARGEST_ID + 2,
        dtype=np.uint16 if corpus.dtype == "uint16" else np.uint32,
        generate_doc_lengths=True,
        long_doc_strategy=LongDocStrategy.fragment,
    )
    dataset.work_dir = work_dir
    dataset.prepare()
    return dataset


class OlmoCorePacked(OlmoCore):
    def __init__(self, work: Work, work_dir: Path) -> None:
        self.work, self._dataset = work, olmo_packed_dataset(work.corpus, work_dir)
        self._order = np.random.default_rng(0).permutation(len(self._dataset)).tolist()

    def check(self, steps: range) -> None:
        inputs = np.concatenate([batch["input_ids"] for batch in self.calls(steps)])
        require(inputs.shape == (len(steps) * STEP_ROWS, SEQ_LEN), "it gives another shape")
        # It does not say where a long document was cut, and a row may have a few such parts.
        before, after = inputs[:, :-1], inputs[:, 1:]
        goes_on = (after == before % LARGEST_ID + 1) | (before == EOT) | (after == EOT)
        require(
            (goes_on | (after > LARGEST_ID)).mean() > 0.999, "its rows are not text of the corpus"
        )


class MegatronCore(_Peer):
    name = "megatron-core"

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        join_a_world_of_one()
        cache = work.corpus.paths[0].with_name("megatron-cache")
        self._dataset = megatron_dataset(work.corpus, work.corpus.num_steps * STEP_ROWS, cache)

    def batch(self, samples: range) -> Any:
        return megatron_batch(self._dataset, samples)


def join_a_world_of_one() -> None:
    """Megatron asks for its rank."""
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)


def megatron_dataset(corpus: Corpus, num_samples: int, cache: Path) -> Any:
    """A blend of equal weights. If `cache` exists, it is opened in the quickest way."""
    prefixes = [str(path.with_suffix("")) for path in corpus.paths]
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=SEQ_LEN,
        blend_per_split=[(prefixes, [1.0] * len(prefixes)), None, None],
        path_to_cache=str(cache),
        tokenizer=SimpleNamespace(eod=EOT, vocab_size=None, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        fast_cache_load=cache.exists(),
        defer_npy_index_mmap=cache.exists(),
    )
    builder = BlendedMegatronDatasetBuilder(GPTDataset, [num_samples, 0, 0], lambda: True, config)
    return builder.build()[0]


def megatron_batch(dataset: Any, samples: range) -> dict[str, Any]:
    items = [dataset[sample] for sample in samples]
    return {
        "input_ids": torch.stack([item["tokens"] for item in items]),
        "targets": torch.stack([item["labels"] for item in items]),
    }
