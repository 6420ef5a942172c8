"""The compiled core and the packages' three roots. All else is in pyproject.toml."""

import sysconfig
import tempfile
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

NATIVE = "client/pgcomm/_native"
# Free-threaded Pythons have no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
PYTHON = f"python{sysconfig.get_python_version()}"
NO_TOOLS = f"""pgcomm's core needs a C compiler and Python's headers. To install them:
  Debian, Ubuntu:  apt install gcc libc6-dev {PYTHON}-dev
  Fedora, RHEL:    dnf install gcc {PYTHON}-devel
  conda:           conda install -c conda-forge gcc
Or run `make wheel` on a machine that has them. That wheel installs without a compiler."""


class BuildCore(build_ext):
    def build_extensions(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text("#include <Python.h>\n")
            try:
                self.compiler.compile([str(probe)], output_dir=folder)
            except (CompileError, OSError) as error:
                raise PlatformError(f"{error}\n\n{NO_TOOLS}") from None
        super().build_extensions()


setup(
    packages=[*find_packages("client"), *find_packages("proto"), *find_packages(include=["pgserver*"])],
    package_dir={"": "client", "pgproto": "proto/pgproto", "pgserver": "pgserver"},
    ext_modules=[
        Extension(
            "pgcomm._native.core",
            sorted(glob(f"{NATIVE}/**/*.c", recursive=True)),
            # This also puts the headers in the sdist.
            depends=sorted(glob(f"{NATIVE}/**/*.h", recursive=True)),
            define_macros=[("_GNU_SOURCE", "1")] + [("Py_LIMITED_API", "0x030B0000")] * STABLE_ABI,
            # Fused arithmetic would give other bits on other processors.
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-ffp-contract=off",
                "-fno-trapping-math",
                "-fvisibility=hidden",
            ],
            py_limited_api=STABLE_ABI,
        )
    ],
    cmdclass={"build_ext": BuildCore},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
