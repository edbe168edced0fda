"""The compiled code. Without a C compiler the install still succeeds, and plain Python is used."""

from Cython.Build import cythonize
from setuptools import Extension, setup

extensions = cythonize(
    [
        Extension("cdc_postgres._decoder", ["connectors/cdc_postgres/_decoder.pyx"]),
        Extension("cdc.reader._envelopes", ["cdc/reader/_envelopes.pyx"]),
        Extension("cdc.worker._events", ["cdc/worker/_events.pyx"]),
        Extension("cdc_redis._packer", ["sinks/cdc_redis/_packer.pyx"]),
    ],
    build_dir="build",
)
for extension in extensions:
    extension.optional = True  # cythonize would drop it
setup(ext_modules=extensions)
