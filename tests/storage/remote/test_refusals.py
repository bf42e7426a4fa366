"""A server's slip decides nothing about what is trained on."""

import numpy as np
import pytest

from pipeline_data import RecipeError, Source, TokenFileError
from tests.corpora import stream_of, write_npy, write_raw
from tests.storage.remote.support import first
from tools.servers.messages import Response, error

pytestmark = pytest.mark.slow

TOKENS = np.arange(1, 1002)


def only(is_meant, rule):
    return lambda request: rule(request) if is_meant(request) else None


@pytest.mark.parametrize("answer", [error(404, "NoSuchKey"), error(403, "AccessDenied")])
@pytest.mark.parametrize("root", ["url", "web_url"])
def test_one_wrong_answer_does_not_drop_a_mask(folder, answer, root):
    write_raw(f"{write_npy(folder.path / 'a.npy', TOKENS)}.loss", TOKENS % 2, "uint8")
    folder.proxy.configure(only(lambda request: request.path.endswith(".loss"), first(1, answer)))
    stream = stream_of(Source("a", f"{getattr(folder, root)}/a.npy"))
    assert set(stream.batch(0).targets[:, ::2].flat) == {-100}


def test_a_mask_that_stays_forbidden_is_an_error(folder):
    write_npy(folder.path / "a.npy", TOKENS)
    forbidden = error(403, "AccessDenied")
    folder.proxy.configure(
        only(lambda request: request.path.endswith(".loss"), lambda _: forbidden)
    )
    with pytest.raises(TokenFileError, match="does not say whether .* set ignore_loss_mask"):
        stream_of(Source("a", f"{folder.url}/a.npy"))
    cured = stream_of(Source("a", f"{folder.url}/a.npy", ignore_loss_mask=True))
    assert cured.batch(0).targets.min() > 0


def test_one_object_under_two_spellings(folder):
    write_npy(folder.path / "a.npy", TOKENS)
    one, other = f"{folder.url}/a.npy", f"{folder.web_url}/a.npy"
    with pytest.raises(TokenFileError, match="has the same tokens as"):
        stream_of(Source("a", [one, other]))
    with pytest.raises(RecipeError, match="holds out for validation: .* has the same tokens"):
        stream_of(Source("a", one, validation_paths=other))


@pytest.mark.parametrize("body", [b"<html><body>Please wait.</body></html>", b"<Error/>"])
@pytest.mark.parametrize("name", ["{}.npy", "{}/a.npy"])
@pytest.mark.parametrize("is_later", [False, True])
def test_a_page_that_is_no_listing_loses_no_file(folder, body, name, is_later):
    for number in range(9):
        write_npy(folder.path / "x" / name.format(number), TOKENS + number)

    def is_meant(request):
        return "delimiter" in request.query and ("continuation-token" in request.query) == is_later

    folder.proxy.configure(only(is_meant, first(1, Response(200, body=body))))
    assert len(stream_of(Source("a", f"{folder.url}/x")).files) == 9


def test_a_path_may_have_an_escaped_at_sign(folder):
    write_npy(folder.path / "me@team.org/a.npy", TOKENS)
    assert (
        stream_of(Source("a", f"{folder.web_url}/me%40team.org/a.npy")).files[0].num_tokens == 1001
    )
