"""The distribution as users get it, away from the checkout."""

import json
import os
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.client.cli.commands import REPOSITORY, run, write_script

PROGRAM = """
    import asyncio, numpy, pgcomm

    async def main():
        async with pgcomm.join() as g:
            print(await g.all_reduce(numpy.array([g.rank + 1])), pgcomm.__file__)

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


def built_wheel(folder):
    """By way of the sdist."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, REPOSITORY)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (REPOSITORY / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{REPOSITORY.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_copy_runs_a_job(tmp_path, source):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    link_requirements(project["project"]["dependencies"], site_packages)
    build_tools = tmp_path / "build-tools"
    build_tools.mkdir()
    link_requirements(project["build-system"]["requires"], build_tools)

    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    flags = ["--no-index", "--no-build-isolation", "--no-compile"]
    run(*pip, "install", *flags, source(tmp_path), env={"PYTHONPATH": os.fspath(build_tools)}, cwd=tmp_path)

    script = write_script(tmp_path, PROGRAM)
    result = run(home / "bin/pgcomm", "run", "-n", 2, script, cwd=tmp_path, env={"PYTHONPATH": ""})
    installed = site_packages / "pgcomm/__init__.py"
    assert sorted(result.stdout.splitlines()) == [f"[0] [3] {installed}", f"[1] [3] {installed}"]
    assert run(home / "bin/pgserver", "--version", cwd=tmp_path).stdout.startswith("pgserver ")
    for package in ("pgcomm", "pgproto", "pgserver"):
        assert (site_packages / package / "py.typed").exists()


def test_the_gpu_check_brings_every_dependency():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    for_pip = run(REPOSITORY / "scripts/gpu-check.sh", "fetch", env={"PYTHON": "echo"}).stdout.split()
    assert set(project["project"]["dependencies"]) <= set(for_pip)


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
