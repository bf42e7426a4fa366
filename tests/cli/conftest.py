import json
from typing import NamedTuple

import pytest

from pipeline_data.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Cli:
    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *arguments):
        status = main([str(argument) for argument in arguments])
        return Result(status, *self._capsys.readouterr())

    def ok(self, *arguments):
        result = self.run(*arguments)
        assert result.status == 0, result
        return result.out

    def json(self, *arguments, status=0):
        result = self.run(*arguments, "--json")
        assert result.status == status, result
        return json.loads(result.out)

    def error(self, *arguments):
        result = self.run(*arguments)
        assert (result.status, result.out, result.err.count("\n")) == (1, "", 1), result
        return result.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs commands in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Cli(capsys)
