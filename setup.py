"""The compiled core and the packages' three roots. All else is in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, find_packages, setup

NATIVE = "client/pgcomm/_native"
# Free-threaded Pythons have no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    packages=[*find_packages("client"), *find_packages("proto"), *find_packages(include=["pgserver*"])],
    package_dir={"": "client", "pgproto": "proto/pgproto", "pgserver": "pgserver"},
    ext_modules=[
        Extension(
            "pgcomm._native.core",
            sorted(glob(f"{NATIVE}/**/*.c", recursive=True)),
            depends=sorted(glob(f"{NATIVE}/**/*.h", recursive=True)),
            define_macros=[("_GNU_SOURCE", "1")] + [("Py_LIMITED_API", "0x030B0000")] * STABLE_ABI,
            # Fused arithmetic would give other bits on other processors.
            extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
            py_limited_api=STABLE_ABI,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
