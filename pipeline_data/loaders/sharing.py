"""One rank opens a corpus, and the whole job gets its stream."""

import io
import os
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from .. import _checks, _torch_internals, _world
from ..errors import ExchangeError, PipelineDataError
from ..ranks.group_store import GroupStore, Patience
from ..ranks.rendezvous import Meeting, attend, explaining
from ..storage.arrays import FileArray, digest_of
from ..tokens.recipe import Recipe
from ..tokens.stream import TokenStream

Value = TypeVar("Value")

_PURPOSE = "open the corpus in shared_stream"


def shared_stream(
    recipe: Recipe, *, balance: bool = False, timeout: float = 1800, **options: Any
) -> TokenStream:
    """`TokenStream(recipe, **options)`, for which only rank 0 lists and opens the files.

    It is collective: every rank of the job must call it, and under NCCL have chosen its GPU. If
    opening fails, all raise. A rank that has another recipe, or its own copy of the files, opens
    them itself. Without a process group it only makes the stream.

    Args:
        recipe: What to read.
        balance: Also share what a loader needs for `balance=True`.
        timeout: The seconds to wait for the other ranks, the opening included.
        options: More arguments for `TokenStream`, such as `split`.

    Example:
        >>> shared_stream(recipe).batch(step=0).input_ids.shape
        (4, 8)
    """
    make = partial(_opened, recipe, _checks.flag("balance", balance), options)
    timeout = _checks.amount("timeout", timeout)
    is_alone = not _world.has_group() or _world.size() == 1 or not _torch_internals.job_has_store()
    if is_alone or not isinstance(recipe, Recipe):
        return make()
    world = _World(timeout)
    # Each rank keeps its own functions, which may not be fit to pickle.
    own = [t for source in recipe.sources for t in source.transforms if callable(t)]
    asked = digest_of(_pickled((recipe, balance, options), own, is_for_comparing=True))
    is_first = dist.get_rank() == 0
    stream, offer = world.run("opened", lambda: _offer(make, own) if is_first else (None, None))
    message = [(asked, offer)]
    dist.broadcast_object_list(message, 0)
    return world.run("taken", lambda: stream or _taken(make, own, asked, *message[0]))


class _World:
    """Ranks wait for each other in the job's store: a process group's timeout would end the job."""

    def __init__(self, timeout: float) -> None:
        assert dist.group.WORLD
        self._timeout = timeout
        with explaining(_PURPOSE):
            store = _torch_internals.connect_to_job_store()
            self._group = GroupStore(store, "Global", dist.group.WORLD)
            self._group.open_session(Patience(timeout).start(), _PURPOSE)

    def run(self, name: str, work: Callable[[], Value]) -> Value:
        """It returns once `work` is done on all ranks. If it raises on one, it raises on all."""
        try:
            result = work()
        except Exception as error:
            self._meet(name, f"Rank {dist.get_rank()} could not open the corpus. {error}")
            raise
        if failure := self._meet(name, None):
            raise ExchangeError(failure)
        return result

    def _meet(self, name: str, failure: str | None) -> str | None:
        meeting = Meeting(name, _PURPOSE, {}, absence_cure="If opening is slow, raise timeout.")
        with explaining(_PURPOSE):
            return attend(self._group, meeting, failure, Patience(self._timeout).start())


def _opened(recipe: Recipe, balance: bool, options: dict[str, Any]) -> TokenStream:
    stream = TokenStream(recipe, **options)
    for interval, _ in stream.schedule.timeline.changes() if balance else ():
        stream.prepare_costs(interval.start_step)
    return stream


def _offer(make: Callable[[], TokenStream], own: list[Any]) -> tuple[TokenStream | None, Any]:
    """The stream, and what the others get. One of our errors travels whole, with its class."""
    try:
        stream = make()
    except PipelineDataError as error:
        return None, error
    return stream, _pickled(stream, own)


def _taken(
    make: Callable[[], TokenStream], own: list[Any], asked: bytes, opened_for: bytes, offer: Any
) -> TokenStream:
    if isinstance(offer, Exception):
        raise offer
    if asked == opened_for:
        reader = _Reader(io.BytesIO(offer))
        reader.own = own
        if _sees_the_same_files(stream := reader.load()):
            return stream  # type: ignore[no-any-return]
    return make()


def _sees_the_same_files(stream: TokenStream) -> bool:
    """By each source's first and last local tokens, masks and indexes.

    A node's own copy may lack or add something, and an `index_dir` may be on one node's disk.
    """
    for documents in stream.corpus.documents:
        for arrays in (
            [span.file.array for span in documents.spans],
            [span.mask.array for span in documents.spans if span.mask],
            [ends.array for ends in documents.ends or () if ends.array],
        ):
            local = [array for array in arrays if not array.store.is_remote]
            if not all(map(_is_here, local[:1] + local[1:][-1:])):
                return False
    return True


def _is_here(array: FileArray) -> bool:
    try:
        status = os.stat(array.path)
    except OSError:
        return False
    return (status.st_ino, status.st_mtime_ns, status.st_ctime_ns) == array.version


class _Writer(pickle.Pickler):
    places: dict[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.places.get(id(value))


class _Reader(pickle.Unpickler):
    own: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.own[place]


def _pickled(value: Any, own: list[Any], *, is_for_comparing: bool = False) -> bytes:
    writer = _Writer(data := io.BytesIO())
    writer.places = {id(function): place for place, function in enumerate(own)}
    writer.fast = is_for_comparing  # so that equal values give equal bytes
    writer.dump(value)
    return data.getvalue()
