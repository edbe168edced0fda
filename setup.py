"""The compiled decoder. Without a C compiler the install still succeeds, and the plain one is used."""

from Cython.Build import cythonize
from setuptools import Extension, setup

[decoder] = cythonize([Extension("cdc_postgres._decoder", ["connectors/cdc_postgres/_decoder.pyx"])], build_dir="build")
decoder.optional = True  # cythonize would drop it
setup(ext_modules=[decoder])
