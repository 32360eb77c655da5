"""The C extension. pyproject.toml has everything else."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "kvrail.transfer._native",
    sources=sorted(glob("transfer/native/*.c")),
    depends=sorted(glob("transfer/native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", "1")],
    # Addresses from a peer may overflow on their way to the bounds check.
    extra_compile_args=["-std=gnu11", "-fwrapv", "-fvisibility=hidden", "-pthread"],
    libraries=["dl", "pthread"],
    py_limited_api=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
