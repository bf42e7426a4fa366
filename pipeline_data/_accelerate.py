"""accelerate shards whatever a `DataLoader` yields, even if that is one rank's share already."""

import traceback

_SHARDING = ("BatchSamplerShard.", "IterableDatasetShard.", "DataLoaderDispatcher.")


def refuse_loader() -> None:
    """Call it when a loader is asked for a batch. Only the call stack shows who asks."""
    if _callers():
        raise ValueError(
            "accelerate is iterating over this loader. It would shard the rows a second time, "
            "which drops most of them, and read ahead of the loader's state. Under transformers' "
            "Trainer, use a StreamDataset from integrations.transformers. In a loop of your own, "
            "iterate over the loader itself, and do not pass it to accelerator.prepare."
        )


def refuse_second_sharding(owner: object, num_shards: int) -> None:
    """Call it when `owner`, which yields one of `num_shards` shares, is asked for an item."""
    if num_shards > 1 and any(name.startswith(_SHARDING) for name in _callers()):
        raise ValueError(
            f"This {type(owner).__name__} yields one rank's share of {num_shards}, and accelerate "
            "shards that again, which drops most of the data. Do not pass its DataLoader to "
            "accelerator.prepare."
        )


def _callers() -> list[str]:
    return [
        frame.f_code.co_qualname
        for frame, _ in traceback.walk_stack(None)
        if frame.f_globals.get("__name__") == "accelerate.data_loader"
    ]
