"""Writes the signatures of `pgcomm.blocking.Channel` from those of `pgcomm.Channel`.

Each operation has `wait=` besides, and the type of its result follows that. No annotation can say so.
"""

import ast
import copy
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "client/pgcomm"
STUB = PACKAGE / "blocking/_channel.pyi"
HEAD = """# Written by scripts/blocking_stub.py.
from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

from pgcomm._api.channel import A, ReduceOp
from pgcomm._api.channel import Channel as AsyncChannel
from pgcomm._base.arrays import ArrayLike
from pgcomm._runtime.work import Work
from pgcomm.blocking._wrap import Closing

"""


def expression(text):
    return ast.parse(text, mode="eval").body


def channel_in(path):
    return next(
        node for node in ast.parse((PACKAGE / path).read_bytes()).body if isinstance(node, ast.ClassDef)
    )


def declared(method, returns):
    declaration = copy.deepcopy(method)
    declaration.body, declaration.returns = [ast.Expr(expression("..."))], expression(returns)
    return declaration


def overloads(method):
    work, result = ast.unparse(method.returns), ast.unparse(method.returns.slice)
    for wait, default, returns in [
        ("Literal[True]", expression("True"), result),
        ("Literal[False]", None, work),
        ("bool", None, f"{work} | {result}"),
    ]:
        overload = declared(method, returns)
        overload.decorator_list = [expression("overload")]
        overload.args.kwonlyargs.append(ast.arg("wait", expression(wait)))
        overload.args.kw_defaults.append(default)
        yield overload


def stub():
    methods = {
        node.name: node for node in channel_in("_api/channel.py").body if isinstance(node, ast.FunctionDef)
    }
    channel, members = channel_in("blocking/_channel.py"), []
    for node in channel.body:
        if isinstance(node, ast.FunctionDef):
            members.append(declared(node, ast.unparse(node.returns)))
        elif isinstance(node, ast.Assign):
            method = methods[node.targets[0].id]
            waits = node.value.func.id == "waits"
            members += [declared(method, ast.unparse(method.returns.slice))] if waits else overloads(method)
    channel.body = members
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", STUB]
    text = HEAD + ast.unparse(channel).replace("\n\n", "\n")
    return subprocess.run(command, input=text, text=True, stdout=subprocess.PIPE, check=True).stdout


if __name__ == "__main__":
    STUB.write_text(stub())
