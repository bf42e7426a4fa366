"""One stage of a run over weighted files, in the order that NumPy 2's generator would give."""

import os
from array import array
from collections.abc import Callable, Iterable
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _allow, _checks
from ..batch.assembly import RowRule
from ..batch.fields import empty_batch
from ..batch.reader import RowReader, TokenFiles
from ..corpus import file_sets
from ..corpus.file_lists import mask_beside
from ..corpus.masks import report_lost_mask
from ..corpus.shards import shard_of
from ..corpus.source_files import stores_for
from ..corpus.tokenizers import Tokenizer, compare_tokenizers, tokenizer_of
from ..errors import TokenFileError
from ..formats import dtypes
from ..formats.megatron import data_path
from ..formats.token_file import TokenFile
from ..order.pcg64 import MAX_TABLE_SIZE, WeightedDraws, permutation_table
from ..rows.plan import Plan
from ..storage.cached import CachedStores
from ..storage.paths import PathLike, absolute
from .recipe import MAX_SEQ_LEN

if TYPE_CHECKING:
    import torch

SAMPLES_PER_STEP = 128

_FIELDS = ("input_ids", "targets", "segment_ids")
_SNIFFED_TOKENS = 1024


def _slot(micro: int, i: int, rank: int, world: int, batch_size: int, *, num_slots: int) -> int:
    """The slot of row `i` of micro-batch `micro` on `rank`."""
    world = _checks.integer("world", world, 1)
    batch_size = _checks.integer("batch_size", batch_size, 1)
    row = _checks.integer("micro", micro) * batch_size + _checks.index("i", i, batch_size)
    slot = row * world + _checks.index("rank", rank, world)
    if slot >= num_slots:
        raise IndexError(
            f"A step has {num_slots} slots, but micro={micro}, i={i}, rank={rank}, world={world} "
            f"and batch_size={batch_size} give slot {slot}. Use fewer rows, or raise "
            "samples_per_step."
        )
    return slot


def _slots(micro: int, rank: int, world: int, batch_size: int, num_slots: int) -> slice:
    """The slots of a micro-batch. Plain, sound arguments skip the checks, which take 1 µs."""
    if type(micro) is type(rank) is type(world) is type(batch_size) is int:
        first = micro * batch_size * world + rank
        last = first + (batch_size - 1) * world
        if micro >= 0 and 0 <= rank < world and first <= last < num_slots:
            return slice(first, last + 1, world)
    last_row = _checks.integer("batch_size", batch_size, 1) - 1
    last = _slot(micro, last_row, rank, world, batch_size, num_slots=num_slots)
    return slice(last - last_row * int(world), last + 1, int(world))


class _SlotMethod:
    """Makes `slot` callable both on an instance and on the class, with each one's step size."""

    def __get__(self, dataset: "ReadOnceDataset | None", _: type) -> Callable[..., int]:
        num_slots = SAMPLES_PER_STEP if dataset is None else dataset.samples_per_step
        return partial(_slot, num_slots=num_slots)


class _PerFile:
    """A sequence whose entry for a file is made when it is first asked for."""

    def __init__(self, make: Callable[[int], NDArray[Any]], num_files: int) -> None:
        self._make = make
        self._entries: list[NDArray[Any] | None] = [None] * num_files

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, file: int) -> NDArray[Any]:
        entry = self._entries[file]
        if entry is None:
            entry = self._entries[file] = self._make(int(file) % len(self))
        return entry


class ReadOnceDataset:
    """One stage of a run over weighted files, in the order that NumPy's generator defines.

    It is for runs that already rely on that order, whose limits
    docs/reference/other_loaders.md lists. A new run should use `Recipe`.

    Args:
        bin_paths: The token files.
        seq_len: The tokens of a row.
        weights: One for each file.
        start_step, end_step: The steps of the stage, as in `range`.
        eot_token_id: The token that ends a document.
        seed: Decides which file each sample draws, and the order of each file's windows.
        dtype: The type of the ids in files without a header. By default uint32.
        samples_per_step: The rows of a step over all ranks. By default `SAMPLES_PER_STEP`.
        allow: As for a `Recipe`.

    Example:
        >>> dataset = ReadOnceDataset(["web.npy"], 8, [1], start_step=0, end_step=9, eot_token_id=0)
        >>> x, y, seg = dataset.get_numpy(step=3, micro=0, batch_size=4, rank=1, world=2)
        >>> x.shape
        (4, 8)
    """

    slot = _SlotMethod()

    def __init__(
        self,
        bin_paths: Iterable[PathLike],
        seq_len: int,
        weights: Iterable[float],
        start_step: int,
        end_step: int,
        eot_token_id: int,
        seed: int = 1234,
        *,
        dtype: DTypeLike | None = None,
        samples_per_step: int | None = None,
        allow: str | Iterable[str] = (),
    ) -> None:
        self.seq_len = _checks.integer("seq_len", seq_len, 1, MAX_SEQ_LEN)
        self.start_step = _checks.integer("start_step", start_step)
        self.end_step = _checks.integer("end_step", end_step, self.start_step)
        self.eot = _checks.index("eot_token_id", eot_token_id, dtypes.ID_LIMIT)
        self.seed = _checks.integer("seed", seed)
        self.samples_per_step = _checks.integer(
            "samples_per_step",
            SAMPLES_PER_STEP if samples_per_step is None else samples_per_step,
            1,
        )
        self.total = (self.end_step - self.start_step) * self.samples_per_step
        _checks.integer("The number of samples of a stage", self.total, 0, 2**62)
        if isinstance(bin_paths, str | bytes | os.PathLike):
            raise TypeError(
                f"bin_paths must be a list of paths, not the one path {_checks.shown(bin_paths)}."
            )
        bin_paths = list(bin_paths)
        self._weights = [_checks.amount(f"weights[{f}]", w) for f, w in enumerate(weights)]
        if not bin_paths or len(bin_paths) != len(self._weights):
            raise ValueError(
                "There must be at least one file, and one weight for each, "
                f"not {len(bin_paths)} files and {len(self._weights)} weights."
            )
        self._draws = WeightedDraws(self.seed, self._weights, self.samples_per_step)
        self._files = _open_all(bin_paths, dtype, self.seq_len, self.eot, _allow.checked(allow))
        self.n_windows = [(file.num_tokens - 1) // self.seq_len for file in self._files]
        files = TokenFiles(self._files, masks=[None] * len(self._files), vocab_size=None)
        self._reader = RowReader(files, RowRule(self.seq_len, self.eot))

    def __getstate__(self) -> dict[str, Any]:
        made_on_demand = ("data", "perm", "_stage", "_table_of")
        return {k: v for k, v in vars(self).items() if k not in made_on_demand}

    def window(self, step: int, slot: int) -> tuple[int, int, NDArray[np.int64]]:
        """The file of a sample, the number of its window in that file, and its tokens."""
        slot = _checks.index("slot", slot, self.samples_per_step, error=IndexError)
        plan = self._plan(step, slice(slot, slot + 1))
        tokens = self._reader.read(plan).tokens.view(f"u{self._reader.files.width}")[0]
        return int(plan.file[0]), int(plan.offset[0]) // self.seq_len, tokens.astype(np.int64)

    def get_numpy(
        self, step: int, micro: int, batch_size: int, rank: int, world: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int32]]:
        """Inputs, targets and segment ids of one micro-batch, in fresh arrays."""
        plan = self._plan(step, _slots(micro, rank, world, batch_size, self.samples_per_step))
        batch: Any = empty_batch(len(plan.source), self.seq_len, _FIELDS)
        self._reader.read_and_assemble(plan, self._reader.rule.outputs(batch, len(plan.source)))
        return batch.input_ids, batch.targets, batch.segment_ids

    def get_batch(
        self,
        step: int,
        micro: int,
        batch_size: int,
        rank: int,
        world: int,
        device: "str | int | torch.device" = "cuda",
    ) -> "tuple[torch.Tensor, torch.Tensor, torch.Tensor]":
        """`get_numpy` as tensors on `device`. A copy to CUDA is pinned and does not block."""
        from .._devices import checked_device, to_device

        target = checked_device(device)
        x, y, seg = self.get_numpy(step, micro, batch_size, rank, world)
        return to_device(x, target), to_device(y, target), to_device(seg, target)

    @cached_property
    def data(self) -> _PerFile:
        """Each file's tokens, as a memory map."""
        return _PerFile(partial(_memory_map, self._files), len(self._files))

    @cached_property
    def perm(self) -> _PerFile:
        """Each file's order of windows."""
        return _PerFile(partial(_order_of_windows, self.seed, self.n_windows), len(self._files))

    @property
    def src(self) -> NDArray[np.int32]:
        """The file of each sample of the stage."""
        return self._stage[0]

    @property
    def occ(self) -> NDArray[np.int64]:
        """For each sample of the stage, the earlier draws of its file."""
        return self._stage[1]

    @cached_property
    def _stage(self) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        return self._draws.first(self.total)

    @cached_property
    def _table_of(self) -> Callable[[int], memoryview]:
        """`perm`, in the form that is quickest to look single entries up in."""
        perm = self.perm
        return cache(lambda file: perm[file].data)

    def _plan(self, step: int, slots: slice) -> Plan:
        """Each file is a source of its own, and each row is one window."""
        if type(step) is not int:
            step = _checks.integer("step", step, None)
        if not self.start_step <= step < self.end_step:
            raise IndexError(
                f"This stage has the steps from {self.start_step} up to {self.end_step}, "
                f"so it has no step {step}."
            )
        files, earlier = self._draws.group(step - self.start_step, slots)
        table_of, n_windows, seq_len = self._table_of, self.n_windows, self.seq_len
        passes, offsets = array("q", files), array("q", files)  # of the right size
        for row, file in enumerate(files):
            passes[row], index = divmod(earlier[row], n_windows[file])
            offsets[row] = table_of(file)[index] * seq_len
        rows, lengths = _one_window_each(len(files), seq_len)
        return Plan(files, passes, rows, files, offsets, lengths)


@lru_cache(maxsize=8)
def _one_window_each(num_rows: int, seq_len: int) -> "tuple[array[int], array[int]]":
    """The `row` and the `length` of a plan of windows."""
    return array("q", range(num_rows)), array("q", [seq_len + 1] * num_rows)


def _open_all(
    paths: list[PathLike], dtype: DTypeLike | None, seq_len: int, eot: int, allow: tuple[str, ...]
) -> list[TokenFile]:
    stores, report = stores_for(allow), _allow.unless_allowed(allow)
    files = [_open(stores, absolute(path), dtype, seq_len, eot) for path in paths]
    file_sets.report_zeros(files, report)
    file_sets.check_dtypes(files, [eot], report)
    tokenizers: list[tuple[TokenFile, Tokenizer | None]] = []
    for file in files:
        store = stores.of(path := os.fspath(file))
        shard = shard_of(store, path, file.num_tokens)
        if "missing_masks" not in allow:
            if mask := mask_beside(store, path, report):
                raise _allow.doubt(
                    "missing_masks",
                    f"{path} comes with a loss mask, {mask}, which ReadOnceDataset would not "
                    "apply. Use Recipe and TokenStream.",
                )
            report_lost_mask(store, file, shard, report)
        tokenizers.append((file, tokenizer_of(store, file, shard)))
    compare_tokenizers(tokenizers, report)
    return files


def _open(
    stores: CachedStores, path: str, dtype: DTypeLike | None, seq_len: int, eot: int
) -> TokenFile:
    store, declared = stores.of(path), dtypes.token_dtype("uint32" if dtype is None else dtype)
    file = TokenFile.found(store, data_path(store, path), declared)
    if file.format == "raw" and dtype is None:
        head = file.read(0, min(file.num_tokens, _SNIFFED_TOKENS))
        if (suspicion := dtypes.suspect(head)) and suspicion.repeated_id != eot:
            sign, likely = suspicion.sign, suspicion.likely_dtype
            raise TokenFileError(
                f"{file.path} has no header, and read as uint32 {sign}. It looks like {likely}: "
                f'pass dtype="{likely}", or dtype="uint32" if the ids really are like that.'
            )
    if file.num_tokens <= seq_len:
        raise TokenFileError(
            f"{file.path} has {file.num_tokens:,} tokens, but a window takes seq_len + 1 = "
            f"{seq_len + 1:,}. Leave the file out, or join it to another."
        )
    if (file.num_tokens - 1) // seq_len > MAX_TABLE_SIZE:
        raise TokenFileError(
            f"{file.path} has more than 2**31 windows, too many for an int32 permutation. "
            "Split it, or use Recipe and TokenStream."
        )
    return file


def _memory_map(files: list[TokenFile], index: int) -> NDArray[Any]:
    file = files[index]
    return np.memmap(file.path, file.dtype, "r", file.array.layout.header_bytes, (file.num_tokens,))


def _order_of_windows(seed: int, n_windows: list[int], file: int) -> NDArray[np.int32]:
    return permutation_table(seed + 1000 + file, n_windows[file])
