"""However a URL is mistyped or misplaced, its secret is in no recipe, pickle or message."""

import pickle

import pytest

from pipeline_data import (
    Phase,
    PipelineDataError,
    ReadOnceDataset,
    Recipe,
    RecipeError,
    Source,
    TokenStream,
)
from pipeline_data.storage import urls
from tests.storage.remote.support import all_that_shows

SIZES = {"seq_len": 8, "global_batch_size": 1}
SIGNED = "https://host.invalid/a.bin?X-Amz-Signature=hush"
PASSWORDS = [
    "hush/hush",
    "hush#hush",
    "hush?hush",
    "12/hush",
    "/hush",
    "a@hush/hush",
    "a'hush/",
    "a',hush/",
]
URLS = [
    *(f"https://me:{password}@host.invalid/a.bin" for password in PASSWORDS),
    *(f"{start}{SIGNED}" for start in ("", " ", "\t", "\xa0", "\ufeff", "a.bin ", '"', "<")),
    "https://host.invalid/b.bin https://me:hush@host.invalid/a.bin",
    "https://john.doe:123/hush@host.invalid/a.bin",
    "https://hush/hush@host.invalid/a.bin",
    "https://me:hush/hush@minio/a.bin",
    "s3://key:hush/hush@bucket/a",
]


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    monkeypatch.setattr(urls, "_secrets", {})


def from_file(url, folder):
    text = f"seq_len = 8\nglobal_batch_size = 1\n[[sources]]\nname = 'a'\npaths = '''{url}'''\n"
    (folder / "r.toml").write_text(text)
    return Recipe.from_toml(folder / "r.toml")


@pytest.mark.parametrize("url", URLS)
def test_no_secret_shows(url, tmp_path):
    for make in (
        lambda: Recipe([Source("a", url)], **SIZES),
        lambda: Recipe([Source("a", "a", validation_paths=[url], index_dir=url)], **SIZES),
        lambda: from_file(url, tmp_path),
        lambda: Recipe([{"name": "a", "paths": url}], **SIZES),
        lambda: Recipe(url, **SIZES),
        lambda: Recipe([Source(url, "a")], **SIZES),
        lambda: Recipe([Source("a", "a", weight=url)], **SIZES),
        lambda: Recipe([Source("a", [[url]], dtype=url)], **SIZES),
        lambda: Recipe([Source("a", "a")], **SIZES, phases=[Phase(1, weights={url: 1})]),
        lambda: TokenStream(url),
        lambda: ReadOnceDataset(url, 8, [1], 0, 1, 0),
    ):
        try:
            recipe = make()
            shown = f"{recipe} {recipe.to_toml()} {pickle.dumps(recipe)}"
        except (PipelineDataError, TypeError) as error:
            shown = all_that_shows(error)
        assert "hush" not in shown


def test_the_cures_give_the_right_url():
    with pytest.raises(RecipeError, match="write / as %2F"):
        Source("a", "https://me:a/b@host.invalid/a.bin")
    for url in ("https://me:a%2Fb@host.invalid/a.bin", f" {SIGNED}\n"):
        assert Source("a", url).paths == ("https://host.invalid/a.bin",)
    assert Source("a", "http://minio:9000/data@v1/a.bin").paths[0].endswith(":9000/data@v1/a.bin")
