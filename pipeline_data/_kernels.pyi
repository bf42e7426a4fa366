from array import array
from typing import Any, Self, final

from numpy.typing import NDArray

_Array = NDArray[Any]

SOURCE_DIGEST: str
INSTRUCTION_SETS: tuple[str, ...]

def bytes_to_cache_line(block: _Array) -> int: ...
def extend_key(key: int, word: int) -> int: ...
def permute(size: int, key: int, indices: _Array) -> None: ...
def mixture_draws(
    tree: _Array, first_sample: int, num_sources: int, sources: _Array, earlier: _Array
) -> None: ...
def mixture_counts(
    tree: _Array, num_samples: int, source_counts: _Array, node_counts: _Array
) -> None: ...
def pcg64_permutation(words: _Array, table: _Array) -> None: ...
def pcg64_draws(
    words: _Array,
    cumulative: _Array,
    first_draw: int,
    counts: _Array,
    choices: _Array,
    earlier: _Array,
) -> None: ...
def segment_bounds(
    segment_ends: _Array, is_counted: _Array, micro_batch_size: int, cu_seqlens: _Array | None
) -> list[tuple[int, int, int]]: ...
def use_instruction_set(name: str) -> None: ...
def checksum(data: bytes) -> int: ...

@final
class Order:
    def __new__(
        cls,
        sources: _Array,
        files: _Array,
        seq_len: int,
        rows_key: int,
        stretches: tuple[tuple[int, int, int, _Array, _Array], ...],
        num_steps: int,
        num_samples: int,
    ) -> Self: ...
    def locate(self, step: object, rows: object) -> list[array[int]] | None: ...

@final
class Assembly:
    def __new__(
        cls,
        num_rows: int,
        seq_len: int,
        delimiter: int,
        delimiter_opens: bool,
        ignore_boundary_targets: bool,
        input_ids: _Array | None,
        targets: _Array | None,
        segment_ids: _Array | None,
        position_ids: _Array | None,
        segment_ends: _Array | None,
    ) -> Self: ...
    def fill(self, windows: _Array, rows: _Array) -> None: ...

@final
class FileTable:
    def __new__(
        cls,
        entries: tuple[tuple[bytes, int, int, int, int, int, bool, int], ...],
        seq_len: int,
        width: int,
    ) -> Self: ...
    def read(
        self,
        files: _Array | array[int],
        offsets: _Array | array[int],
        windows: _Array | None,
        assembly: Assembly | None,
        num_threads: int,
        cached_first: bool,
    ) -> tuple[int, str, int] | None: ...
