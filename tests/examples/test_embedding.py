"""The server's answers follow the trainer's weights. It downloads the pretrained model."""

import json
import re
import signal
import sys
import time
import urllib.request

import pytest

from tests.client.cli.commands import REPOSITORY, Command

EXAMPLES = REPOSITORY / "examples"
STEPS = 5


def test_every_answer_matches_the_version_that_it_names(url, job):
    options = {"env": {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}}
    where = ("--url", url, "--job", job)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with Command(sys.executable, EXAMPLES / "embedding_server.py", "--port", 0, *where, **options) as server:
        with Command(
            sys.executable,
            EXAMPLES / "embedding_trainer.py",
            "--steps",
            STEPS,
            "--servers",
            1,
            *where,
            **options,
        ) as trainer:
            address = server.read_until("serving on")[-1].split()[-1]
            answers = []
            while not answers or answers[-1]["version"] < STEPS:
                assert trainer.poll() in (None, 0), trainer.stderr.read()
                with direct.open(f"{address}/similarity?a=pgcomm&b=collective+communication") as response:
                    answers.append(json.load(response))
                time.sleep(0.02)
            trained = trainer.finish()
        server.send_signal(signal.SIGINT)
        assert (server.finish().returncode, trained.returncode) == (0, 0)

    similarities = [float(each) for each in re.findall(r"^version \d+  (\S+)", trained.stdout, re.MULTILINE)]
    assert trained.stdout.count("servers: 1") == STEPS
    assert similarities[-1] > similarities[0] + 0.1
    for answer in answers:
        assert answer["similarity"] == pytest.approx(similarities[answer["version"]], abs=1e-5)
