"""The core compiles without a warning, for this processor and for Arm."""

import struct
import sys
import sysconfig

import pytest

from tests.native.compiling import FLAGS, NATIVE, PLAIN_SOURCES, STRICT, run_compiler

EM_AARCH64 = 183


def test_gcc_has_no_warning(tmp_path):
    stable_abi = [] if sysconfig.get_config_var("Py_GIL_DISABLED") else ["-DPy_LIMITED_API=0x030B0000"]
    python = ["-isystem", sysconfig.get_path("include"), *stable_abi]
    # Some warnings come from the optimiser. One object, because two folders have files of one name.
    command = ["gcc", "-O2", *FLAGS, *STRICT, *python, "-r", *sorted(NATIVE.glob("*/*.c")), "-o", "core.o"]
    run_compiler(command, tmp_path)


def test_clang_has_no_warning_for_aarch64(tmp_path):
    """Without the binding, which would need the headers of a Python for Arm."""
    pytest.importorskip("ziglang")
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu.2.28"]
    # Long doubles have no vector instructions.
    flags = ["-O3", *FLAGS, *STRICT, "-Wno-pass-failed"]
    for source in PLAIN_SOURCES:
        run_compiler([*zig, *flags, "-c", source, "-o", "part.o"], tmp_path)
        assert struct.unpack_from("<H", (tmp_path / "part.o").read_bytes(), 18) == (EM_AARCH64,)
