"""The distribution as users get it, away from the checkout."""

import json
import os
import platform
import re
import shutil
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.client.cli.commands import REPOSITORY, run, write_script

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
CORE = "pgcomm/_native/core.abi3.so"
C_FILES = list(REPOSITORY.glob("client/pgcomm/_native/**/*.[ch]"))
PROGRAM = """
    import asyncio, numpy, pgcomm
    from pgcomm._native import core

    async def main():
        async with pgcomm.join() as g:
            print(await g.all_reduce(numpy.array([g.rank + 1])), core.__file__)

    asyncio.run(main())
"""


def link_requirements(requirements, site_packages):
    """Lend these packages, and no others, from this environment: no index is needed, and an undeclared
    dependency shows."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            distribution = metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (site_packages / name).exists():
                    (site_packages / name).symlink_to(distribution.locate_file(name))
            link_requirements(distribution.requires or [], site_packages)


class Environment:
    """A fresh virtual environment with pgcomm's dependencies."""

    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "venv/bin"
        venv.create(self.bin.parent, symlinks=True)
        self.site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.bin.parent}))
        link_requirements(PROJECT["project"]["dependencies"], self.site_packages)
        (folder / "build-tools").mkdir()
        link_requirements(PROJECT["build-system"]["requires"], folder / "build-tools")

    def install(self, *source, status=0, **variables):
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python"]
        flags = ["--no-index", "--no-build-isolation", "--no-compile"]
        env = {"PYTHONPATH": os.fspath(self.folder / "build-tools"), **variables}
        return run(*pip, "install", *flags, *source, env=env, cwd=self.folder, status=status)

    def assert_it_runs_a_job(self, core_in):
        script = write_script(self.folder, PROGRAM)
        result = run(self.bin / "pgcomm", "run", "-n", 2, script, cwd=self.folder, env={"PYTHONPATH": ""})
        assert sorted(result.stdout.splitlines()) == [f"[{rank}] [3] {core_in / CORE}" for rank in (0, 1)]
        assert run(self.bin / "pgserver", "--version", cwd=self.folder).stdout.startswith("pgserver ")


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def copy_of(names, folder):
    folder.mkdir()
    for name in names:
        if (REPOSITORY / name).is_dir():
            built = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
            shutil.copytree(REPOSITORY / name, folder / name, ignore=built)
        else:
            shutil.copy2(REPOSITORY / name, folder)
    return folder


def clone_in(folder):
    """What the image is built from, and the tools. Parallel tests must not share a build folder."""
    lines = re.findall(r"(?m)^COPY (?!--from)(.*) \S+$", (REPOSITORY / "deploy/Dockerfile").read_text())
    return copy_of([*" ".join(lines).split(), "Makefile", "scripts"], folder / "clone")


def make(*arguments, cwd, **options):
    return run("make", *arguments, cwd=cwd, env={"MAKEFLAGS": ""}, **options)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    clone = clone_in(tmp_path_factory.mktemp("wheel"))
    make("wheel", f"WHEEL_VENV={sys.prefix}", cwd=clone)
    return clone / "dist"


def test_the_wheel_fits_old_systems_and_new_pythons_and_needs_no_compiler(dist, environment):
    (wheel,) = dist.glob("*.whl")
    assert wheel.name.endswith(f"-cp311-abi3-manylinux_2_28_{platform.machine()}.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"pgcomm/py.typed", "pgproto/py.typed", "pgserver/py.typed", "pgcomm/_native/core.pyi"} <= set(
        names
    )
    assert "pgserver/protocols/http/static/index.html" in names
    assert not [name for name in names if name.endswith((".c", ".h"))]
    environment.install(wheel, CC="no-such-compiler")
    environment.assert_it_runs_a_job(environment.site_packages)


def test_the_sdist_holds_the_c_sources_and_headers(dist):
    (sdist,) = dist.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert C_FILES and {str(path.relative_to(REPOSITORY)) for path in C_FILES} <= names


def test_the_core_may_be_built_with_a_newer_python_than_it_runs_on():
    """The headers of 3.12 and 3.13 define these without the new reference that 3.11 needs."""
    unsafe = re.compile(r"Py_RETURN_(NONE|TRUE|FALSE|NOTIMPLEMENTED)")
    assert not [path for path in C_FILES if unsafe.search(path.read_text())], "use Py_NewRef"


def test_installing_from_a_git_url_builds_the_core(environment, tmp_path):
    clone = clone_in(tmp_path)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "c"],
    ):
        run("git", *command, cwd=clone)
    environment.install(f"git+{clone.as_uri()}")
    environment.assert_it_runs_a_job(environment.site_packages)


def test_make_rebuilds_an_editable_install_when_a_c_file_changes(environment, tmp_path):
    clone = clone_in(tmp_path)
    environment.install("--editable", clone)
    environment.assert_it_runs_a_job(clone / "client")

    link_requirements(PROJECT["dependency-groups"]["core"], environment.site_packages)
    (clone / ".venv").symlink_to(environment.bin.parent)
    (clone / ".venv/.installed").touch()
    make("--question", ".venv/.installed", cwd=clone)
    with (clone / "client/pgcomm/_native/binding/module.c").open("a") as source:
        source.write('__attribute__((used)) const char edit[] = "a later edit";\n')
    make(".venv/.installed", cwd=clone)
    assert b"a later edit" in (clone / "client" / CORE).read_bytes()


@pytest.mark.parametrize("lack", [{"CC": "no-such-compiler"}, {"CFLAGS": "-nostdinc"}], ids=str)
def test_without_a_compiler_or_headers_it_says_what_to_install(environment, tmp_path, lack):
    result = environment.install(clone_in(tmp_path), status=1, **lack)
    assert "apt install gcc libc6-dev python3." in result.stderr
    assert "Traceback" not in result.stderr


def test_the_gpu_check_brings_every_dependency():
    for_pip = run(REPOSITORY / "scripts/gpu-check.sh", "fetch", env={"PYTHON": "echo"}).stdout.split()
    assert {*PROJECT["project"]["dependencies"], *PROJECT["build-system"]["requires"]} <= set(for_pip)


def test_the_gpu_check_installs_a_wheel_without_a_compiler_or_an_index(dist, environment):
    tools = ["hypothesis", "ml_dtypes", "pip", "psutil", "pytest", "pytest-asyncio", "pytest-timeout"]
    link_requirements(tools, environment.site_packages)
    before = set(environment.site_packages.iterdir())
    env = {"PYTHON": str(environment.bin / "python"), "WHEELS": str(dist), "CC": "no-such-compiler"}
    result = run(dist.parent / "scripts/gpu-check.sh", env=env | {"CUDA_VISIBLE_DEVICES": ""}, status=1)
    assert "no usable GPU" in result.stderr
    assert "DriverError" in result.stderr or "(0)" in result.stderr  # so pgcomm was imported
    assert set(environment.site_packages.iterdir()) == before


def test_lint_refuses_an_upward_import_even_for_types(tmp_path):
    clone = clone_in(tmp_path)
    upward = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import pgcomm._api.group\n"
    (clone / "client/pgcomm/_base/upward.py").write_text(upward)
    env = {"PYTHONPATH": f"{clone}/client:{clone}/proto"}
    result = run(Path(sys.executable).with_name("lint-imports"), cwd=clone, env=env, status=1)
    assert "pgcomm._base.upward -> pgcomm._api.group" in result.stdout


def test_neither_the_library_nor_the_command_imports_a_heavy_framework():
    program = "import json, sys, pgcomm._cli as cli; cli.build_parser(); print(json.dumps(list(sys.modules)))"
    loaded = set(json.loads(run(sys.executable, "-c", program).stdout))
    assert "pgcomm" in loaded
    assert not loaded & {"cupy", "torch", "pgserver"}


def test_joining_does_not_search_the_installed_packages(url, job):
    program = f"""if True:
        import importlib.metadata, pgcomm
        importlib.metadata.Distribution.discover = None
        pgcomm.blocking.join({url!r}, job={job!r}, rank=0, size=1).close()
    """
    run(sys.executable, "-c", program)
