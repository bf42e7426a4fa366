import io
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline_data.cli.console import progress

from .support import COMMAND, ENVIRONMENT, texts, write_jsonl

EXTRAS = ["tokenizers", "pyarrow", "matplotlib", "tqdm", "zstandard"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def corpus(cli):
    write_jsonl("in.jsonl", texts(2000))
    cli.ok("tokenize", "in.jsonl", "--out", "out")


@pytest.mark.parametrize("command", ["tokenize", "check", "plan", "show"])
def test_every_command_has_help_with_an_example(cli, command):
    assert command in cli.ok("--help")
    assert f"Example: pipeline-data {command} " in cli.ok(command, "--help")


@pytest.mark.parametrize(
    "options",
    [["--step", "1.5"], ["--step", "8,12"], ["--step=-1"], ["--step=0", "--rows=3:3"], []],
)
def test_a_misuse_has_the_status_2(cli, options):
    result = cli.run("show", "r.toml", *options)
    assert (result.status, result.out) == (2, "")
    assert "error: " in result.err


def test_errors_of_the_recipe_and_the_system_are_one_line(cli, corpus):
    assert "none.toml: It cannot be read" in cli.error("plan", "none.toml")
    assert "Not a directory" in cli.error("tokenize", "in.jsonl", "--out", "in.jsonl/out")


def test_all_commands_run_without_torch_and_the_extras(cli):
    Path("a.py").write_text("print('hello')\n")
    program = f"""
import sys
sys.modules.update(dict.fromkeys({["torch", *EXTRAS]}))
sys.stderr.isatty = lambda: True
from pipeline_data.cli.main import main
assert main(["tokenize", "a.py", "--out", "out"]) == 0
for command in (["check"], ["plan", "--pp=2"], ["show", "--step=0"]):
    assert main([*command, "out/recipe.toml"]) == 0
"""
    subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, check=True, timeout=60)


@pytest.mark.parametrize(
    ("package", "arguments"),
    [
        ("tokenizers", ["tokenize", "in.jsonl", "--out", "new", "--tokenizer", "t.json"]),
        ("pyarrow", ["tokenize", "in.jsonl", "--out", "new", "--format", "parquet"]),
        ("matplotlib", ["plan", "out/recipe.toml", "--plot", "a.png"]),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(
    cli, corpus, monkeypatch, package, arguments
):
    for module in (package, "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, module, None)
    assert f"Run: pip install {package}" in cli.error(*arguments)


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_only_a_terminal_gets_a_progress_bar(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream())
    with progress(10, "file", delay_seconds=0) as advance:
        advance(1)
    assert ("0/10" in sys.stderr.getvalue()) == (stream is Terminal)


@pytest.mark.slow
def test_an_ascii_locale_and_a_closed_pipe_give_no_traceback(corpus):
    command = [*COMMAND, "show", "out/recipe.toml", "--step", "0"]
    options = {"env": ENVIRONMENT | {"PYTHONIOENCODING": "ascii"}, "stderr": subprocess.PIPE}
    assert rb"caf\xe9" in subprocess.check_output(command, timeout=60, **options)
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 141)
