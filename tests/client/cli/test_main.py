import pytest

import pgproto
from pgcomm._cli import main

SCRIPT = __file__


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    monkeypatch.setattr("os.environ", {})


def test_version(capsys):
    with pytest.raises(SystemExit) as exit:
        main(["--version"])
    assert (exit.value.code, capsys.readouterr().out) == (0, f"pgcomm {pgproto.__version__}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "-n", "2"], "nothing to run"),
        (["run", "-n", "2", "missing\x1b.py"], "there is no script 'missing\\x1b.py'"),
        (["run", "-n", "2", "--url", "http://127.0.0.1", SCRIPT], "http://127.0.0.1"),
        (["run", "-n", "2", "--nodes", "2", SCRIPT], "pass --url"),
        (["run", "-n", "2", "--nodes", "2", "--url", "127.0.0.1", SCRIPT], "pass --job"),
        (["run", "-n", "2", "--nodes", "2", "--url", "127.0.0.1", "--job", "j", SCRIPT], "needs --node-rank"),
        (["run", "-n", "2", "--node-rank", "1", SCRIPT], "must be less than --nodes 1"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("pgcomm: ")
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["run", SCRIPT], "required: -n"),
        (["run", "-n", "0", SCRIPT], "1 or more, not '0'"),
        (["run", "-n", "1", "--grace", "nan", SCRIPT], "expected seconds"),
    ],
)
def test_a_bad_option_is_named(capsys, arguments, message):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == 2
    assert message in capsys.readouterr().err
