"""A training loop under torchdata's loader, stopped and resumed by the manual's rule."""

import io
import itertools
import warnings

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

NUM_EPOCHS = 3


def stored(state):
    """`state` after a trip through a checkpoint that holds plain values only."""
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def stateful_loader(dataset, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*set_vital")
        return StatefulDataLoader(dataset, **options)


def over_sampler(make_sampler, **options):
    def build(**more_options):
        sampler = make_sampler()
        return stateful_loader(range(100), sampler=sampler, **options | more_options), sampler

    return build


def train(build, stops=(), first_options=None, **options):
    """The (epoch, batch) pairs of a run, and (epoch, None) after each loop.

    `build` gives a loader and what takes `set_epoch`. Both are made anew, and the state loaded,
    whenever the number of pairs is in `stops`.
    """
    seen, epoch = [], 0
    loader, epoch_taker = build(**(options if first_options is None else first_options))
    while epoch < NUM_EPOCHS:
        epoch_taker.set_epoch(epoch)
        for batch in loader:
            seen.append((epoch, torch.as_tensor(batch).tolist()))
            if len(seen) in stops:
                break
        else:
            seen.append((epoch, None))
            epoch += 1
        if len(seen) in stops:
            state = stored(loader.state_dict())
            loader, epoch_taker = build(**options)
            loader.load_state_dict(state)
    return seen


def assert_resumes_anywhere(build):
    unbroken = train(build)
    points = range(1, len(unbroken))
    for stops in [points, *zip(points), *zip(points, points[2:], strict=False)]:
        assert train(build, stops) == unbroken, stops


def assert_resumes_with_forked_workers(build, **options):
    options |= {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    unbroken = train(build, **options)
    for stops in (range(1, len(unbroken)), ends_of_epochs(unbroken)):
        assert train(build, stops, **options) == unbroken, stops


def assert_resumes_with_spawned_workers(build):
    """Spawning costs seconds, so only the resumed loaders do it, and keep their workers."""
    forked = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    spawned = forked | {"multiprocessing_context": "spawn", "persistent_workers": True}
    unbroken = train(build, **forked)
    assert train(build, (1, ends_of_epochs(unbroken)[1]), forked, **spawned) == unbroken


def ends_of_epochs(seen):
    return list(itertools.compress(itertools.count(1), (batch is None for _, batch in seen)))
