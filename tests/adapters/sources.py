"""Sources and contexts that the tests of all adapters share."""

import json
from itertools import islice

from pipeline_data import ShardableSourceAdapter, SourceContext

ALONE = SourceContext(epoch=0, rank=0, world_size=1, worker_id=0, num_workers=0, seed=0)


class Numbers(ShardableSourceAdapter):
    """An adapter as a user would write it."""

    def __init__(self, numbers):
        self.numbers = numbers

    def initial_state(self):
        return {"next": 0, "cycle": 0}

    def is_cycle_start_state(self, state):
        return self.normalize_state(state)["next"] == 0

    def advance_cycle(self, state):
        return {"next": 0, "cycle": state["cycle"] + 1}

    def iter_samples(self, context, *, state=None):
        state = self.normalize_state(state)
        share = self.shard_items(self.numbers, context)
        for i in range(state["next"], len(share)):
            yield {"id": share[i], "_adapter_state": {**state, "next": i + 1}}


def contexts(world_size, num_workers, *, epoch=0):
    return [
        SourceContext(epoch, rank, world_size, worker, num_workers, seed=0)
        for rank in range(world_size)
        for worker in range(max(1, num_workers))
    ]


def write_files(folder, sizes, pack=bytes):
    """Files whose records have the ids 0, 1, 2 and so on."""
    numbers = iter(range(sum(sizes)))
    paths = [folder / f"part-{i}.jsonl" for i in range(len(sizes))]
    for path, size in zip(paths, sizes, strict=True):
        lines = [json.dumps({"id": number}) + "\n" for number in islice(numbers, size)]
        path.write_bytes(pack("".join(lines).encode()))
    return paths


def ids(samples):
    return [sample["id"] for sample in samples]


def assert_resumes_anywhere(adapter, context):
    limit = 30
    samples = list(islice(adapter.iter_samples(context), limit))
    for done, sample in enumerate(samples, 1):
        state = json.loads(json.dumps(sample["_adapter_state"]))
        rest = islice(adapter.iter_samples(context, state=state), limit - done)
        assert list(rest) == samples[done:]
        assert state == sample["_adapter_state"]
