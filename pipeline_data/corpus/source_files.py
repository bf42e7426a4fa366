"""The files of one source: it lists them, opens them, and finds their document ends."""

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .. import _checks
from .._allow import Report, doubt, raise_error, unless_allowed
from ..errors import TokenFileError
from ..formats.document_ends import Delimiters, DocumentEnds
from ..formats.ends_file import SideIndex
from ..formats.indexes import Scan, has_empty_table, own_ends, scan_of, table_of
from ..formats.token_file import TokenFile
from ..storage.arrays import HEAD_ITEMS
from ..storage.cached import CachedStore, CachedStores
from ..storage.urls import root_of
from ..storage.waiting import in_parallel
from . import file_sets
from .file_lists import Listed, list_files
from .masks import Mask, open_mask, report_lost_mask
from .shards import Shard, shard_of
from .tokenizers import Tokenizer, tokenizer_of

if TYPE_CHECKING:
    from ..tokens.source import Source

# Every rank scans at every start, so more than this must be done once, by the `index` command.
MOST_SCANNED_BYTES = 2**28

_ENDS_LOOKED_AT = 8


class Opened(NamedTuple):
    file: TokenFile
    mask: Mask | None
    pattern: str
    shard: Shard | None  # if `tokenize` wrote it
    tokenizer: Tokenizer | None


def _trains_on_zeros(own: Opened) -> bool:
    """At its end. Zeros that are masked are padding."""
    file, mask = own.file, own.mask
    if not file.ends_in_zeros or not file.num_tokens:
        return False
    return not mask or bool(mask.read(file.num_tokens - 1, 1)[0])


def stores_for(allow: Collection[str], retry_seconds: float | None = None) -> CachedStores:
    return CachedStores(accepts_touched="touched_files" in allow, retry_seconds=retry_seconds)


class SourceFiles:
    """Faults after which the work could go on are passed to `report`, unless they are allowed."""

    def __init__(
        self,
        source: "Source",
        delimiters: Delimiters,
        stores: CachedStores,
        allow: Collection[str],
        report: Report = raise_error,
    ) -> None:
        self.source, self._delimiters, self._cached = source, delimiters, stores
        self._allow, self.report = allow, unless_allowed(allow, report)
        self._stores: dict[str, CachedStore] = {}

    def store_of(self, path: str) -> CachedStore:
        root = root_of(path)
        if root not in self._stores:
            self._stores[root] = self._cached.of(path, self.source.storage_options)
        return self._stores[root]

    def training(self) -> list[Listed]:
        return self._list(self.source.paths, self.source.loss_mask_paths, self.report)

    def held_out(self) -> list[Listed]:
        source = self.source
        patterns = source.validation_paths or ()
        files = self._list(patterns, source.validation_loss_mask_paths, self.report)
        bare = next((file for file in files if not file.mask_path), None)
        if bare and self.store_of(bare.path).kind(bare.path) and self._trains_with_masks():
            message = (
                f"Source {source.name!r} has loss masks, but {bare.path} of its validation_paths "
                "has none, so its prompts would be targets. Name it in validation_loss_mask_paths."
            )
            self.report(doubt("missing_masks", message))
        return files

    def open(self, listed: Listed) -> Opened:
        return self.complete(self.open_tokens(listed.path), listed)

    def open_tokens(self, path: str) -> TokenFile:
        return TokenFile.found(self.store_of(path), path, self.source.dtype)

    def complete(self, file: TokenFile, listed: Listed) -> Opened:
        """Adds its mask, and what its writer says of it."""
        path, pattern, mask_path = listed
        store = self.store_of(path)
        mask = open_mask(self.store_of(mask_path), mask_path, file) if mask_path else None
        shard = shard_of(store, path, file.num_tokens) if file.format == "megatron" else None
        if shard and shard.entry["tokens"] != file.num_tokens:
            raise TokenFileError(
                f"{path} has {file.num_tokens:,} tokens, but `tokenize` wrote "
                f"{shard.entry['tokens']:,} under that name. Copy it again. If it is another file, "
                "give it another name."
            )
        if not mask and not self.source.ignore_loss_mask:
            report_lost_mask(store, file, shard, self.report)
        return Opened(file, mask, pattern, shard, tokenizer_of(store, file, shard))

    def without_blanks(self, opened: list[Opened]) -> list[Opened]:
        """A worker of dolma that got no document leaves zeros, beside an empty table."""

        def is_blank(file: TokenFile) -> bool:
            is_zero = (
                file.ends_in_zeros and not file.read(0, min(file.num_tokens, HEAD_ITEMS)).any()
            )
            return is_zero and has_empty_table(self.store_of(os.fspath(file)), file)

        return [own for own in opened if "zeros" in self._allow or not is_blank(own.file)]

    def check_set(self, opened: Sequence[Opened]) -> None:
        """Whether the files fit each other."""
        by_pattern: dict[str, list[TokenFile]] = {}
        for own in opened:
            by_pattern.setdefault(own.pattern, []).append(own.file)
        for pattern, files in by_pattern.items():
            file_sets.refuse_mixed_formats(pattern, files)
        files = [own.file for own in opened]
        file_sets.report_unnamed_mask(files, self.report)
        file_sets.refuse_repeats(files, may_be_copies="same_tokens" in self._allow)

    def check_tokens(self, opened: Sequence[Opened]) -> None:
        """From samples. The `check` command has a scan of its own."""
        file_sets.report_zeros([own.file for own in opened if _trains_on_zeros(own)], self.report)
        file_sets.check_dtypes([own.file for own in opened], self._delimiters.ids, self.report)

    def check_training_masks(self, training: Sequence[Opened], held_out: Sequence[Opened]) -> None:
        masked = next((own.file.path for own in held_out if own.mask), None)
        if masked and training and not any(own.mask for own in training):
            message = (
                f"{masked} of the validation_paths of source {self.source.name!r} has a loss mask, "
                "but its paths have none, so their prompts would be targets. Name their masks in "
                "loss_mask_paths."
            )
            self.report(doubt("missing_masks", message))

    def check_chats(self, opened: Sequence[Opened]) -> None:
        masked = [own for own in opened if own.mask or (own.shard and own.shard.has_mask)]
        # Files that were written alike are found by one pattern, so one stands for them all.
        for own in () if self.source.needs_ends else {own.pattern: own for own in masked}.values():
            if self._are_undivided_chats(own):
                message = (
                    f"{own.file.path} holds chats. In windows they would be cut, and see each "
                    f'other. Give source {self.source.name!r} packing="whole".'
                )
                self.report(doubt("cut_chats", message))

    def _are_undivided_chats(self, own: Opened) -> bool:
        """datatrove's masked files are for pre-training, and open-instruct's have a table."""
        store, eot = self.store_of(os.fspath(own.file)), self._delimiters.eot_token_id
        if own.shard:
            return eot is None or eot != own.shard.manifest.eot_token_id
        if own.file.format != "megatron":
            return bool(table_of(store, own.file))
        ends = None if self._delimiters.ids else own_ends(store, own.file)
        return bool(ends and ends.num_ends)

    def doubtful_file(self, opened: Sequence[Opened]) -> TokenFile | None:
        """The largest that the delimiter is to divide, and that neither starts nor ends with it."""
        if self.source.needs_ends or not (ids := set(self._delimiters.ids)):
            return None
        files = (own.file for own in opened if own.file.format in ("megatron", "datatrove"))
        lacking = (file for file in files if ids.isdisjoint(file.edges))
        return max(lacking, key=lambda file: file.num_tokens, default=None)

    def check_delimiter(self, file: TokenFile) -> None:
        """By the file's own index, if that has several documents."""
        if not (ends := own_ends(self.store_of(os.fspath(file)), file)):
            return
        inner = [end for end in ends.first(_ENDS_LOOKED_AT).tolist() if 0 < end < file.num_tokens]
        ids, name = set(self._delimiters.ids), self.source.name
        if inner and all(ids.isdisjoint(file.read(end - 1, 2).tolist()) for end in inner):
            message = (
                f"The documents of {file.path} neither end nor start with the recipe's delimiter, "
                "so they would see each other. Check eot_token_id and bos_token_id, or give source "
                f'{name!r} boundaries="index".'
            )
            self.report(doubt("wrong_delimiter", message))

    def document_ends(self, files: Sequence[TokenFile], purpose: str) -> list[DocumentEnds]:
        """`purpose` completes "it needs document ends for ..."."""
        found = in_parallel(self.ends_or_scan, files)
        name = self.source.name
        if lacking := [os.fspath(f) for f, ends in zip(files, found, strict=True) if not ends]:
            raise TokenFileError(
                f"Source {name!r} needs to know where documents end, for {purpose}. But there is "
                f"no index of {_checks.listed(lacking, ', ')}, and no delimiter to look for. Give "
                "the recipe its eot_token_id or bos_token_id, or copy the index too."
            )
        scans = [scan for scan in found if isinstance(scan, Scan)]
        if sum(scan.num_bytes for scan in scans) > MOST_SCANNED_BYTES:
            raise TokenFileError(
                f"Source {name!r} needs to know where documents end, for {purpose}. Reading "
                f"{_checks.listed([scan.origin for scan in scans], ', ')} at every start would be "
                "slow. Run `python -m pipeline_data index RECIPE` once. If their folder is "
                "read-only or remote, first give the source an index_dir."
            )
        scanned = iter(in_parallel(Scan.run, scans))
        all_ends = [ends if isinstance(ends, DocumentEnds) else next(scanned) for ends in found]
        self._report_no_delimiter(files, all_ends)
        return all_ends

    def _trains_with_masks(self) -> bool:
        source = self.source
        if source.loss_mask_paths or source.ignore_loss_mask:
            return bool(source.loss_mask_paths)
        files = self._list(source.paths, None, lambda _: None)  # validation does not need them
        return bool(files) and all(file.mask_path for file in files)

    def _report_no_delimiter(
        self, files: Sequence[TokenFile], all_ends: Sequence[DocumentEnds]
    ) -> None:
        """A file that is one document has no end but its last token, which is then looked at."""
        if not files or any(ends.num_ends or not ends.delimiters for ends in all_ends):
            return
        file = max(files, key=lambda file: file.num_tokens)
        edges = file.num_tokens and {*file.read(0, 1), *file.read(file.num_tokens - 1, 1)}
        if edges and edges.isdisjoint(self._delimiters.ids):
            message = (
                f"No file of source {self.source.name!r} has the delimiter, so each would be taken "
                "for one document. Check eot_token_id and bos_token_id."
            )
            self.report(doubt("wrong_delimiter", message))

    def ends_or_scan(self, file: TokenFile) -> DocumentEnds | Scan | None:
        """Its own index or its side file, and without either the scan that would find the ends."""
        if not isinstance(found := self.own_ends_or_scan(file), Scan):
            return found
        side = SideIndex(found, self.source.index_dir)
        store = self.store_of(side.path)
        return side.open(store) if store.kind(side.path) else found

    def own_ends_or_scan(self, file: TokenFile) -> DocumentEnds | Scan | None:
        store = self.store_of(os.fspath(file))
        return own_ends(store, file) or scan_of(store, file, self._delimiters, self.report)

    def _list(
        self, patterns: Sequence[str], masks: Sequence[str] | None, report: Report
    ) -> list[Listed]:
        ignore = self.source.ignore_loss_mask
        return list_files(self.store_of, patterns, masks, ignore_loss_mask=ignore, report=report)
