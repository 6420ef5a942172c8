"""What programs and operators rely on. Adding to it is free; what is here must go on working.

After an addition, `python -m tests.test_interface > tests/interface.txt` records it.
"""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pgcomm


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
    text = subprocess.run(
        [sys.executable, "-m", *command, "--help"], capture_output=True, text=True, check=True
    ).stdout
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


def interface():
    return sorted({*python_names(pgcomm), *flags("pgcomm"), *flags("pgserver")})


def test_names_signatures_and_flags_are_the_recorded_ones():
    assert interface() == Path(__file__).with_name("interface.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(interface()))
