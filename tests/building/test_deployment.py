"""The package away from this repository: vendored under another name, and installed."""

import re
import shutil
from pathlib import Path

import pytest

from .checkout import ROOT, Checkout, last_error, output, python

pytestmark = pytest.mark.slow

VENDORED = "trainer.third_party.data.pipeline_data"
PIP_INSTALL = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]


def run_job(name, folder, **variables):
    shutil.copy(Path(__file__).with_name("job.py"), folder)
    return output(python("job.py", name, cwd=folder, **variables)).splitlines()


@pytest.fixture(scope="module")
def usual_digest(tmp_path_factory):
    return run_job("pipeline_data", tmp_path_factory.mktemp("job"), PYTHONPATH=ROOT)[1]


@pytest.fixture(scope="module")
def monorepo(tmp_path_factory):
    root = tmp_path_factory.mktemp("monorepo")
    output(Checkout(root / "trainer" / "third_party" / "data").build())
    assert "No module named" in last_error(python("-c", "import pipeline_data", cwd=root))
    return root


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The package installed from a wheel that was built from the sdist."""
    folder = tmp_path_factory.mktemp("install")
    checkout = Checkout(folder / "checkout")
    output(python("-m", "build", "--no-isolation", "-o", "dist", checkout.root, cwd=folder))
    shutil.rmtree(checkout.root)
    output(python(*PIP_INSTALL, "--target", "site", *folder.glob("dist/*.whl"), cwd=folder))
    return folder / "site"


def test_a_vendored_copy_gives_the_golden_order(monorepo):
    shutil.copytree(ROOT / "tests", monorepo / "tests", ignore=shutil.ignore_patterns("*.pyc"))
    for path in monorepo.glob("tests/**/*.py"):
        path.write_text(re.sub(r"\bfrom pipeline_data\b", f"from {VENDORED}", path.read_text()))
    output(python("-m", "pytest", "tests/tokens/test_golden.py", cwd=monorepo))


def test_pickles_of_a_vendored_copy_work_in_a_spawn_worker(monorepo, usual_digest):
    assert run_job(VENDORED, monorepo) == [str(monorepo / VENDORED.replace(".", "/")), usual_digest]


def test_every_module_of_a_vendored_copy_imports(monorepo):
    program = f"""
import importlib, pkgutil, {VENDORED} as package
for module in pkgutil.walk_packages(package.__path__, "{VENDORED}."):
    if not module.name.endswith(("__main__", "integrations.torchtitan")):  # it needs that trainer
        print(importlib.import_module(module.name).__name__)
"""
    assert f"{VENDORED}.tokens.stream" in output(python("-c", program, cwd=monorepo)).split()


def test_an_installed_package_runs_the_job(site, tmp_path, usual_digest):
    expected = [str(site / "pipeline_data"), usual_digest]
    assert run_job("pipeline_data", tmp_path, PYTHONPATH=site) == expected


def test_a_wheel_holds_the_package_with_its_types_and_its_command_and_nothing_else(site):
    names = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert names == {"bin", "pipeline_data"}
    assert (site / "bin" / "pipeline-data").exists()
    assert (site / "pipeline_data" / "py.typed").exists()


def test_the_stub_describes_the_extension(site, tmp_path):
    # Without the other modules, mypy has no need to read torch.
    package = tmp_path / "pipeline_data"
    package.mkdir()
    (package / "__init__.py").touch()
    for path in site.glob("pipeline_data/_kernels.*"):
        shutil.copy(path, package)
    result = python("-m", "mypy.stubtest", "pipeline_data._kernels", cwd=tmp_path)
    assert "no issues found in 1 module" in output(result)


def test_an_editable_install_imports_until_the_sources_change(tiny, tmp_path):
    output(python(*PIP_INSTALL, "--target", "site", "--editable", tiny.root, cwd=tmp_path))
    assert Path(output(tiny.evaluate("kernels.__file__"))).parent == tiny.root / "pipeline_data"
    tiny.edit_a_source()
    assert "was built from other sources. Run: " in last_error(tiny.evaluate("kernels"))
