"""Builds the Cython modules in cyext/ into otptorch.native. Everything else is in pyproject.toml."""

from Cython.Build import cythonize
from setuptools import Extension, setup

setup(
    ext_modules=cythonize(
        [Extension("otptorch.native.prctl", ["cyext/prctl.pyx"])],
        build_dir="build/cython",
        language_level=3,
    )
)
