from array import array
from collections.abc import Container, Sequence
from typing import Any, Self, final, type_check_only

from numpy.typing import NDArray
from typing_extensions import disjoint_base

_Array = NDArray[Any]
_Numbers = _Array | array[int]
_Range = tuple[int, int, int]

SOURCE_DIGEST: str
INSTRUCTION_SETS: tuple[str, ...]

def bytes_to_cache_line(block: _Array) -> int: ...
def extend_key(key: int, word: int) -> int: ...
def permute(size: int, key: int, indices: _Array) -> None: ...
def index_of(size: int, key: int, entry: int) -> int: ...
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
def lay_out_rows(
    rows: _Numbers, lengths: _Numbers, seq_len: int, marks: _Array
) -> tuple[array[int], array[int]]: ...
def count_sources(sources: _Numbers, names: tuple[str, ...]) -> dict[str, int]: ...
def use_instruction_set(name: str) -> None: ...
def checksum(data: bytes) -> int: ...

@final
class Schedule:
    def __new__(
        cls,
        rows_key: int,
        intervals: tuple[tuple[int, int, int, _Array, _Array], ...],
        num_steps: int,
        num_samples: int,
        fraction_key: int = 0,
    ) -> Self: ...
    def row_numbers(self, step: object, rows: object) -> array[int] | None: ...
    def draws(self, step: int, rows: _Numbers) -> tuple[array[int], array[int], array[int]]: ...

@final
class Assembly:
    def __new__(
        cls,
        num_rows: int,
        seq_len: int,
        eot_token_id: int,
        bos_token_id: int,
        ignore_boundary_targets: bool,
        input_ids: _Array | None,
        targets: _Array | None,
        segment_ids: _Array | None,
        position_ids: _Array | None,
        marks: _Array | None,
        is_cold: bool = False,
    ) -> Self: ...
    def fill(self, rows: _Numbers, tokens: _Array, marks: _Array | None) -> None: ...

@final
class StepOutputs:
    assembly: Assembly
    def __new__(cls, assembly: Assembly, columns: _Array, micro_batch_size: int) -> Self: ...
    def count(self) -> None: ...
    def bounds(self, min_segments: int) -> tuple[list[tuple[int, int, int]], array[int]]: ...

@final
class Files:
    def __new__(cls, entries: tuple[Any, ...]) -> Self: ...
    def drop(self, index: int, accept_new_time: bool) -> None: ...

@final
@type_check_only
class Search:
    def run(
        self, fetched: dict[_Range, bytes], num_threads: int, cached_first: bool
    ) -> list[tuple[_Range, str, int]]: ...
    def pieces(self) -> tuple[array[int], ...]: ...
    def costs(self) -> array[int]: ...
    def stats(self) -> array[int]: ...

@final
class Indexes:
    def __new__(cls, files: Files, table: _Array, memories: tuple[_Array | None, ...]) -> Self: ...
    def around(self, places: _Numbers, offsets: _Numbers, lengths: _Numbers) -> Search: ...

@disjoint_base
class RowFinder:
    def search(
        self, sources: _Numbers, passes: _Numbers, numbers: _Numbers, marks: _Array | None
    ) -> Search: ...

@final
class WindowFinder(RowFinder):
    def __new__(
        cls,
        first_windows: _Array,
        spans: _Array,
        seq_len: int,
        indexes: Indexes | None,
        ignore_boundary_targets: bool,
    ) -> Self: ...

@final
class GroupFinder(RowFinder):
    def __new__(
        cls, indexes: Indexes, first_rows: _Array, groups: _Array, seq_len: int
    ) -> Self: ...
    def groups_of(self, sources: _Numbers, passes: _Numbers, numbers: _Numbers) -> Search: ...

@final
class Reader:
    def __new__(cls, files: Files, seq_len: int, width: int) -> Self: ...
    def read(
        self,
        plan: Sequence[Any],
        assembly: Assembly | None = None,
        tokens: _Array | None = None,
        num_threads: int = 1,
        fetched: dict[_Range, bytes] | None = None,
        first_row: int = 0,
        cached_first: bool = True,
    ) -> tuple[int, str, int, int, int] | None: ...

@final
class Selection:
    def __new__(cls, bounds: _Array, stride: int, file_starts: _Array, first_file: int) -> Self: ...
    def stats(self, seq_len: int, kept: int) -> tuple[int, int, int, int, int]: ...

def deal(costs: _Numbers, num_ranks: int) -> array[int]: ...

@type_check_only
class Pass:
    num_rows: int
    def costs(self) -> array[int]: ...
    def rows_of(self, documents: _Numbers) -> array[int]: ...

@final
class WindowPass(Pass):
    def __new__(
        cls, selection: Selection, key: int, seq_len: int, ignores_targets: bool
    ) -> Self: ...

@final
class PackedPass(Pass):
    stats: tuple[int, int, int, int, int]
    def __new__(
        cls,
        selection: Selection,
        key: int,
        seq_len: int,
        kept: int,
        multiple: int,
        num_rows: int,
        may_cut: bool,
    ) -> Self: ...

@final
class PassFinder(RowFinder):
    def __new__(
        cls, made: dict[tuple[int, int], Pass], last_begun: Container[tuple[int, int]], seq_len: int
    ) -> Self: ...

@final
class Steps:
    needs_marks: bool
    def __new__(cls, schedule: Schedule, reader: Reader, rule: Assembly) -> Self: ...
    def set_finder(self, sources: tuple[int, ...], finder: RowFinder) -> None: ...
    def fill(self, step: int, rows: _Numbers, edits: Edits | None, assembly: Assembly) -> bool: ...
    def read(
        self,
        first_step: int,
        rows: _Numbers,
        edits: Edits | None,
        sources: _Array,
        num_threads: int,
        outputs: tuple[StepOutputs, ...] | None,
        tokens: _Array | None,
        marks: _Array | None,
    ) -> list[tuple[int, list[tuple[int, int]]]]: ...
    def assemble(
        self,
        first_step: int,
        rows: _Numbers,
        sources: _Array,
        outputs: tuple[StepOutputs, ...],
        shares: Sequence[tuple[_Numbers, _Array, _Array | None]],
    ) -> None: ...

@final
class TextFinder:
    def __new__(
        cls,
        token_bytes: bytes,
        token_starts: _Array,
        text_bytes: bytes,
        text_starts: _Array,
        leads: _Array,
    ) -> Self: ...
    def find(self, ids: _Array) -> array[int]: ...

@disjoint_base
class Edit: ...

@final
class Exclusion(Edit):
    def __new__(
        cls, indexes: Indexes, first_file: int, shifts: _Array, numbers: _Array
    ) -> Self: ...
    def search(self, pieces: _Numbers) -> Search: ...

@final
class RepeatMasker(Edit):
    def __new__(cls, min_count: int, max_period: int) -> Self: ...

@final
class MiddleFiller(Edit):
    def __new__(
        cls, key: int, rate: float, spm_rate: float, eot: int, bos: int, ids: tuple[int, int, int]
    ) -> Self: ...

@final
class Edits:
    def __new__(cls, edits: tuple[Edit, ...], firsts: _Array) -> Self: ...

@final
class RowEditor:
    def __new__(cls, tokens: _Array, marks: _Array, seq_len: int) -> Self: ...
    def apply(self, edit: Edit, draws: _Numbers, searched: Search | None = None) -> int: ...
    def choose(self, filler: MiddleFiller, draws: _Numbers) -> array[int]: ...
    def rearrange(
        self, all_cuts: _Numbers, prefix_id: int, middle_id: int, suffix_id: int
    ) -> int: ...
