"""The digits examples reach the weights that one process of plain torch reaches on the same batches."""

import re

import numpy as np

from examples import digits
from tests.client.cli.commands import PGCOMM, REPOSITORY, run

EXAMPLES = REPOSITORY / "examples"


def train_with_torch(steps):
    import torch
    from torch.nn.functional import cross_entropy

    data = digits.Digits()
    weights = {
        name: torch.tensor(array, requires_grad=True) for name, array in digits.Model(0).weights.items()
    }
    optimizer = torch.optim.SGD(weights.values(), lr=digits.LEARNING_RATE, momentum=digits.MOMENTUM)
    for step in range(steps):
        images, labels = map(torch.from_numpy, data.batch(step))
        hidden = torch.relu(images @ weights["hidden.weight"] + weights["hidden.bias"])
        optimizer.zero_grad()
        cross_entropy(hidden @ weights["output.weight"] + weights["output.bias"], labels).backward()
        optimizer.step()
    return {name: weight.detach().numpy() for name, weight in weights.items()}


def assert_same_weights(path, steps):
    expected = train_with_torch(steps)
    with np.load(path) as saved:
        assert set(saved) == set(expected)
        ours, theirs = (
            np.concatenate([side[name].ravel() for name in expected]) for side in (saved, expected)
        )
    # Rounding gives 1e-7, or 1e-4 when it tips a ReLU over. One lost step gives 1e-2.
    assert np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < 2e-3


def test_three_ranks_with_unequal_shares_train_as_one_process_does(tmp_path):
    saved = tmp_path / "weights.npz"
    result = run(*PGCOMM, "run", "-n", 3, EXAMPLES / "train_digits.py", "--steps", 100, "--save", saved)
    assert float(re.search(r"final accuracy on 360 held-out images: ([\d.]+)%", result.stdout)[1]) > 95
    assert_same_weights(saved, 100)


def test_a_kill_and_a_replacement_lose_no_step(tmp_path):
    saved = tmp_path / "weights.npz"
    arguments = ["--kill-at", 10, "--target", 0.95, "--save", saved]
    result = run(*PGCOMM, "run", "-n", 3, "--max-restarts", 1, EXAMPLES / "elastic_digits.py", *arguments)
    assert result.stderr.count("was killed by SIGKILL; restart 1 of 1") == 1
    assert "joined as rank 2 and received the weights" in result.stdout
    endings = re.findall(r"finished after (\d+) steps with accuracy ([\d.]+)%", result.stdout)
    assert len(endings) == 3
    ((steps, accuracy),) = set(endings)
    assert float(accuracy) >= 95
    assert_same_weights(saved, int(steps))
