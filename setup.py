"""Has pip compile the extension just as tools/build.py does. The metadata is in pyproject.toml."""

import runpy
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class BuildKernels(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        script = runpy.run_path("tools/build.py")
        output = Path(self.get_ext_fullpath(extension.name))
        try:
            with tempfile.TemporaryDirectory() as scratch:
                script["compile_extension"](script["_builds"].read_sources(), Path(scratch), output)
        except script["BuildError"] as error:
            raise CompileError(str(error)) from None


setup(
    ext_modules=[Extension("pipeline_data._kernels", sources=[])],
    cmdclass={"build_ext": BuildKernels},
)
