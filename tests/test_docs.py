"""The manual's first programs run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/groups.md"])
def test_the_programs_run(page, tmp_path):
    programs = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert programs
    for program in programs:
        (tmp_path / "program.py").write_text(program)
        command = [sys.executable, "-m", "pgcomm", "run", "-n", "3", "program.py"]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=100)


def test_the_tutorial_prints_what_it_shows(tmp_path):
    text = (ROOT / "docs/index.md").read_text()
    for name, program in re.findall(r"Save this as `(\S+)`.*?```python\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(program)

    def typed(command):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return subprocess.run(
            command.split(), cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )

    (first, shown_first), (job, shown) = re.findall(r"```console\n\$ (.*?)\n(.*?)```", text, re.DOTALL)
    assert (typed(first).stdout, typed(job).stdout) == (shown_first, shown)

    old, new = re.search(r"replace `(.*?)` with `(.*?)`", " ".join(text.split())).groups()
    (tmp_path / "mean.py").write_text((tmp_path / "mean.py").read_text().replace(old, new))
    complaint = typed(job).stderr
    for line in re.search(r"```text\n(.*?)```", text, re.DOTALL)[1].splitlines():
        assert re.search(".*".join(map(re.escape, line.split("..."))), complaint)


def test_links_lead_to_files_and_every_page_is_listed():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for page in [ROOT / "README.md", *pages]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert [
        page.name for page in pages if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()
    ] == []
