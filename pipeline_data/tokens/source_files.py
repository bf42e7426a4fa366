"""The files of one source: it lists them, opens them, and finds their document ends."""

import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from .. import _checks
from ..errors import TokenFileError
from ..formats import file_sets
from ..formats.discovery import Report, raise_error
from ..formats.document_ends import Delimiters, DocumentEnds
from ..formats.file_lists import Listed, list_files
from ..formats.masks import Mask, open_mask
from ..formats.own_indexes import own_ends
from ..formats.scanning import Scan, scan_of
from ..formats.side_indexes import SideIndex
from ..formats.token_file import TokenFile
from ..storage.survey import Survey, Surveys
from ..storage.threads import in_parallel
from .source import Source

# Every rank scans at every start, so more than this must be done once, by the `index` command.
MOST_SCANNED_BYTES = 2**28


class Opened(NamedTuple):
    file: TokenFile
    mask: Mask | None
    pattern: str


class SourceFiles:
    def __init__(self, source: Source, delimiters: Delimiters, surveys: Surveys) -> None:
        self.source, self._delimiters, self._surveys = source, delimiters, surveys

    def store_of(self, path: str) -> Survey:
        return self._surveys.of(path, self.source.storage_options)

    def training(self, report: Report = raise_error) -> list[Listed]:
        return self._list(self.source.paths, self.source.loss_mask_paths, report)

    def held_out(self, report: Report = raise_error) -> list[Listed]:
        source = self.source
        files = self._list(source.validation_paths or (), source.validation_loss_mask_paths, report)
        if source.loss_mask_paths and not all(file.mask_path for file in files):
            warnings.warn(
                f"Source {source.name!r} has loss masks, but its validation_paths have none, so "
                "every held-out token is a target. Name them in validation_loss_mask_paths.",
                stacklevel=1,
            )
        return files

    def open(self, listed: Listed) -> Opened:
        path, pattern, mask_path = listed
        file = TokenFile.found(self.store_of(path), path, self.source.dtype)
        mask = open_mask(self.store_of(mask_path), mask_path, file) if mask_path else None
        return Opened(file, mask, pattern)

    def check(self, opened: Sequence[Opened]) -> None:
        by_pattern: dict[str, list[TokenFile]] = {}
        for file, _, pattern in opened:
            by_pattern.setdefault(pattern, []).append(file)
        for pattern, files in by_pattern.items():
            file_sets.refuse_mixed_formats(pattern, files)
        files = [own.file for own in opened]
        file_sets.refuse_repeats(files)
        file_sets.warn_of_unnamed_mask(files)
        file_sets.check_declared_dtype(files, self._delimiters.ids)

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
        self._warn_of_no_delimiter(files, all_ends)
        return all_ends

    def _warn_of_no_delimiter(
        self, files: Sequence[TokenFile], all_ends: Sequence[DocumentEnds]
    ) -> None:
        """A file that is one document has no end but its last token, which is then looked at."""
        if not files or any(ends.num_ends or not ends.delimiters for ends in all_ends):
            return
        file = max(files, key=lambda file: file.num_tokens)
        edges = file.num_tokens and {*file.read(0, 1), *file.read(file.num_tokens - 1, 1)}
        if edges and edges.isdisjoint(self._delimiters.ids):
            warnings.warn(
                f"No file of source {self.source.name!r} has the delimiter, so each is taken for "
                "one document. If that is not meant, check eot_token_id and bos_token_id.",
                stacklevel=1,
            )

    def ends_or_scan(self, file: TokenFile) -> DocumentEnds | Scan | None:
        """Its own index or its side file, and without either the scan that would find the ends."""
        if not isinstance(found := self.own_ends_or_scan(file), Scan):
            return found
        side = SideIndex(found, self.source.index_dir)
        store = self.store_of(side.path)
        return side.open(store) if store.kind(side.path) else found

    def own_ends_or_scan(self, file: TokenFile) -> DocumentEnds | Scan | None:
        store = self.store_of(os.fspath(file))
        return own_ends(store, file) or scan_of(store, file, self._delimiters)

    def _list(
        self, patterns: Sequence[str], masks: Sequence[str] | None, report: Report
    ) -> list[Listed]:
        ignore = self.source.ignore_loss_mask
        return list_files(self.store_of, patterns, masks, ignore_loss_mask=ignore, report=report)
