"""What docs/migrating.md tells people to write."""

import ast
import inspect
import re

import pgcomm
from tests.client.cli.commands import PGCOMM, REPOSITORY, run, write_script

PAGE = (REPOSITORY / "docs/migrating.md").read_text()


def test_the_program_runs(url, tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    printed = run(*PGCOMM, "run", "--url", url, "-n", 2, write_script(tmp_path, program)).stdout
    assert sorted(printed.splitlines()) == ["[0] 0 [1. 1. 1. 1.]", "[1] 1 [1. 1. 1. 1.]"]


def test_every_call_in_the_tables_fits_its_signature():
    calls = re.findall(r"`(?:\w+ = )?(g|pgcomm)\.(\w+)(\([^`]*\))`", "".join(re.findall(r"\n\|.*", PAGE)))
    assert len(calls) > 20
    for owner, name, arguments in calls:
        call = ast.parse(name + arguments, mode="eval").body
        function = getattr(pgcomm.Group if owner == "g" else pgcomm, name)
        given = [owner, *call.args] if owner == "g" else call.args
        inspect.signature(function).bind(*given, **{keyword.arg: None for keyword in call.keywords})
