"""Builds the extension in place."""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    target = runpy.run_path(str(ROOT / "pipeline_data" / "_native.py"))["extension_path"]()
    if target.exists():
        return
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as private:
        shutil.copytree(ROOT / "csrc", Path(private, "csrc"))
        Path(private, "pipeline_data").mkdir()
        shutil.copy(ROOT / "pipeline_data" / "_native.py", Path(private, "pipeline_data"))
        command = [sys.executable, str(ROOT / "setup.py"), "-q", "build_ext", "--inplace"]
        subprocess.run(command, cwd=private, check=True)
        os.replace(next(Path(private, "pipeline_data").glob("_kernels*.so")), target)


if __name__ == "__main__":
    main()
