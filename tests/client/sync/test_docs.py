"""Each program on these pages runs as its first line says, and prints what the page shows after it."""

import re

import pytest

from tests.client.cli.commands import PGCOMM, REPOSITORY, run

PAGES = ["mesh.md", "gradient-sync.md", "weight-sync.md"]
PROGRAM = re.compile(r"```python\n(# pgcomm run -n (\d+) (\S+)\n.*?)```\n\n```text\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_the_programs_of_a_page(page, url, tmp_path):
    text = (REPOSITORY / "docs" / page).read_text()
    programs = PROGRAM.findall(text)
    assert 0 < len(programs) == text.count("```python")
    for source, ranks, name, shown in programs:
        (tmp_path / name).write_text(source)
        printed = run(*PGCOMM, "run", "--url", url, "-n", ranks, name, cwd=tmp_path).stdout
        assert re.sub(r"(?m)^\[\d+\] ", "", printed) == shown
