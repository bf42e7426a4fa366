"""The extension. All other metadata is in pyproject.toml."""

import os
import runpy

from Cython.Build import cythonize
from setuptools import Extension, setup

digest = runpy.run_path("pipeline_data/_native.py")["source_digest"]()

extension = Extension(
    "pipeline_data._kernels",
    ["csrc/_kernels.pyx"],
    include_dirs=["csrc"],
    define_macros=[("PIPELINE_DATA_SOURCE_DIGEST", f'"{digest}"')],
    # -fwrapv: wrong tables may overflow an index, which is then refused rather than undefined.
    extra_compile_args=["-O3", "-fwrapv", "-pthread"],
    extra_link_args=["-pthread"],
)
directives = {
    "language_level": 3,
    "boundscheck": os.environ.get("PIPELINE_DATA_BOUNDSCHECK") == "1",
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
}

setup(ext_modules=cythonize([extension], compiler_directives=directives, quiet=True))
