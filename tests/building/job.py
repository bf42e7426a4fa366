"""A user's job, which imports the package by the name in its first argument.

It prints where the package lies, and a digest of batches that a `spawn` worker made from pickles.
"""

import hashlib
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np


def main(name):
    package = importlib.import_module(name)
    sources = []
    for number, source in enumerate(["web", "code"]):
        path = Path(f"{source}.npy").absolute()
        np.save(path, (np.arange(5000, dtype=np.uint16) + number) % 101)
        sources.append(package.Source(source, path, weight=1 + number))
    recipe = package.Recipe(sources, seq_len=16, global_batch_size=8, eot_token_id=0)
    stream = package.TokenStream(recipe)
    permutation = package.Permutation(1000, 7)

    digest = hashlib.sha256()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        assert worker.submit(permutation.__getitem__, 3).result() == permutation[3]
        assert type(worker.submit(package.TokenFile, "absent").exception()) is (
            package.TokenFileError
        )
        for step, batch in enumerate(worker.map(stream.batch, range(5))):
            assert type(batch) is package.Batch
            for field in ("input_ids", "targets", "segment_ids", "position_ids"):
                assert np.array_equal(getattr(batch, field), getattr(stream.batch(step), field))
                digest.update(getattr(batch, field))
    print(Path(package.__file__).parent, digest.hexdigest(), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
