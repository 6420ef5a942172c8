"""What programs and operators rely on. Adding to it is free; what is here must go on working.

After an addition, `python -m tests.test_interface > tests/interface.txt` records it.
"""

import ast
import asyncio
import contextlib
import dataclasses
import inspect
import io
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import pgcomm
import pgcomm.testing
from pgcomm._cli import build_parser
from pgproto.address import Address
from pgserver.cli.flags import parse_flags
from pgserver.core.access import Access
from pgserver.core.limits import Limits
from pgserver.protocols.http import site
from pgserver.protocols.http.metrics import Metrics
from pgserver.server import Server

ANY = "..."  # for a label whose values are not promised


def parameters(function):
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def python_names(module):
    for name in module.__all__:
        thing, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(thing):
            yield from python_names(thing)
        elif not inspect.isclass(thing):
            yield path + (parameters(thing) if callable(thing) else "")
        elif issubclass(thing, Exception):
            yield f"{path} is {', '.join(base.__name__ for base in thing.__bases__)}"
            yield from (f"{path}.{fact}" for fact in inspect.get_annotations(thing))
        elif dataclasses.is_dataclass(thing) or issubclass(thing, tuple):
            yield from (
                f"{path}.{field}" for field in inspect.get_annotations(thing) if not field.startswith("_")
            )
        else:
            for member, value in inspect.getmembers(thing):
                if not member.startswith("_"):
                    yield f"{path}.{member}" + (parameters(value) if callable(value) else "")


def flags(*command):
    parse = build_parser().parse_args if command[0] == "pgcomm" else lambda argv: parse_flags(argv, {})
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        parse([*command[1:], "--help"])
    text = printed.getvalue()
    usage = text.split("\n\n")[0]
    for options in re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE):
        yield from (
            f"{' '.join(command)} {flag}"
            for flag in re.findall(r"(?<!\S)--?[a-z][\w-]*", options)
            if flag not in ("-h", "--help")
        )
    if usage.rstrip().endswith("..."):
        for subcommand in re.findall(r"^    ([a-z]+)\b", text.removeprefix(usage), re.MULTILINE):
            yield f"{' '.join(command)} {subcommand}"
            yield from flags(*command, subcommand)


def client_variables():
    """Each name that stands alone as a string in the client's source, be it read or set."""
    for path in Path(pgcomm.__file__).parents[1].glob("pgcomm*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and re.fullmatch(r"PGCOMM_[A-Z0-9_]+", str(node.value)):
                yield f"${node.value}"


def daemon_variables():
    asked = []

    class Environment(dict):
        def get(self, name, default=None):
            asked.append(f"${name}")
            return default

    parse_flags([], Environment())
    return asked


def routes(server):
    served = site.Site(server)
    parts_of_the_page = served._files.keys() - {"/"}
    yield from (f"GET {path}" for path in (served._probes | served._routes).keys() - parts_of_the_page)
    yield from (f"GET /status?{name}" for name in site._STATUS_PARAMETERS)


def metrics(server):
    server.counters.requests[ANY] = server.counters.dropped[ANY] = 1
    scraped = Metrics(server).response().body.decode().replace(f'"{pgcomm.__version__}"', f'"{ANY}"')
    for family in text_string_to_metric_families(scraped):
        if not family.name.startswith("process_"):
            assert family.samples, f"count something in {family.name}, so that its labels show"
            for sample in family.samples:
                labels = "".join(f"{{{name}={value}}}" for name, value in sample.labels.items())
                yield f"metric {sample.name}{labels} is a {family.type}"


async def http():
    server = Server(Address("127.0.0.1", 0), False, Limits(), Access())  # it opens no socket
    return [*routes(server), *metrics(server)]


def interface():
    commands = [*flags("pgcomm"), *flags("pgserver")]
    variables = [*client_variables(), *daemon_variables()]
    return sorted(
        {*python_names(pgcomm), *python_names(pgcomm.testing), *commands, *variables, *asyncio.run(http())}
    )


def test_names_signatures_flags_variables_routes_and_metrics_are_the_recorded_ones():
    assert interface() == Path(__file__).with_name("interface.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(interface()))
