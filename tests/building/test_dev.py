"""The refusals of tools/dev. CI runs its set-up, on a fresh clone."""

import subprocess

from .checkout import TIMEOUT, environment, only_error


def dev(checkout, *arguments, **variables):
    return subprocess.run(
        [checkout.root / "tools" / "dev", *arguments],
        cwd="/",
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


def test_an_unknown_command_gets_the_usage_and_sets_nothing_up(clean):
    result = dev(clean, "tset")
    assert result.returncode == 2
    assert result.stderr.startswith("usage: tools/dev")
    assert not (clean.root / ".venv").exists()


def test_an_unusable_python_is_one_line(clean):
    assert "Found no Python 3.11 or newer (tried false)" in only_error(
        dev(clean, "demo", PYTHON="false")
    )
