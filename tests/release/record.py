"""Records a release. At its commit, run: python -m tests.release.record"""

import json
import pickle
import tempfile
from pathlib import Path

import pipeline_data

from . import features, interface, stored


def record(scratch):
    def folder():
        return Path(tempfile.mkdtemp(dir=scratch))

    states = {}
    for kind, make in stored.MAKERS.items():
        _, state = stored.items_and_state(make(folder()), stored.ITEMS_BEFORE)
        unbroken, _ = stored.items_and_state(
            make(folder()), stored.ITEMS_BEFORE + stored.ITEMS_AFTER
        )
        states[kind] = {"state": state, "following": unbroken[stored.ITEMS_BEFORE :]}
    return {
        "signatures": interface.signatures(),
        "bases": interface.bases(),
        "attributes": interface.attributes(folder()),
        "flags": interface.flags(),
        "json_keys": interface.json_keys(folder()),
        "states": states,
        "tokenize": {
            "stopped": stored.tokenize(folder(), [*stored.DOCUMENTS[:4], None])[1],
            "finished": stored.tokenize(folder(), stored.DOCUMENTS)[1],
        },
        "features": {name: feature(name, folder()) for name in features.FEATURES},
        "folders": {
            kind: {
                "stopped": features.tokenize(kind, folder(), stops=True)[1],
                "finished": features.tokenize(kind, folder())[1],
            }
            for kind in features.FOLDERS
        },
    }


def feature(name, folder):
    features.write_files(folder)
    recipe, before = features.recipe(name, folder), features.STEPS_BEFORE
    entry = {
        "state": features.steps_and_state(recipe, before)[1],
        "following": features.steps_and_state(recipe, before + features.STEPS_AFTER)[0][before:],
        "pickle": pickle.dumps(features.recipe(name, features.PICKLED_FOLDER)).hex(),
    }
    if name in features.SCANNED:
        entry["ends"] = {f: (folder / f).read_bytes().hex() for f in features.index(name, folder)}
    return entry


def as_text(sections):
    """JSON with a line for each entry, so that it can be read and searched."""
    blocks = [
        f'"{name}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for name, entries in sections.items()
    ]
    return "{\n" + ",\n".join(blocks) + "\n}\n"


if __name__ == "__main__":
    path = Path(__file__).with_name(f"{pipeline_data.__version__}.json")
    with tempfile.TemporaryDirectory() as scratch:
        text = as_text(record(scratch))
    with open(path, "x") as file:  # a record is never written again
        file.write(text)
