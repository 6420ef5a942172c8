"""The code that docs/torch.md gives for frameworks, and for fault-tolerant training."""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import pgcomm
import pgcomm.torch
from tests.client.cli.commands import REPOSITORY
from tests.support.daemon import Daemon

PROGRAMS = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/torch.md").read_text(), re.DOTALL)
DATASET = [{"x": torch.tensor([float(index)])} for index in range(16)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return {"loss": (self.weight * x).mean()}


def follow_the_manual(word, **names):
    (program,) = [each for each in PROGRAMS if word in each]
    exec(program, names := names | {"dist": dist, "pgcomm": pgcomm})
    return names


def trainer():
    model = Model()
    follow_the_manual("TrainingArguments", model=model, dataset=DATASET)
    return model


def accelerate():
    model = Model()
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(DATASET, batch_size=8)
    names = follow_the_manual("Accelerator", model=model, optimizer=optimizer, loader=loader)
    for batch in names["loader"]:
        names["accelerator"].backward(names["model"](**batch)["loss"])
        names["optimizer"].step()
    assert model.weight.item() == pytest.approx(1 - 0.1 * 7.5)
    with pytest.raises(pgcomm.MismatchError, match=r"passed \(2,\) at \S+test_frameworks.py"):
        names["accelerator"].reduce(torch.ones(1 + dist.get_rank()))
    return model


def lightning():
    from lightning import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module = Module()
    follow_the_manual("DDPStrategy", module=module, loader=DataLoader(DATASET, batch_size=8))
    assert module.model.weight.item() == pytest.approx(1 - 3 * 0.1 * 7.5)
    return module.model


def under_torchrun(rank, framework, directory):
    os.chdir(directory)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0"
    )
    return framework().weight.item(), dist.get_backend()


@pytest.mark.parametrize("framework", [trainer, accelerate, lightning])
def test_a_framework_trains_on_the_back_end(run, tmp_path, framework):
    with Daemon() as daemon:
        env = {
            "PGCOMM_URL": daemon.url,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": daemon.url.rpartition(":")[2],
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RUN_ID": "framework",
            "HF_HUB_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        first, second = run(under_torchrun, 2, framework, tmp_path, env=env)
    assert first == second and first[0] < 1 and first[1] == "pgcomm"


def train_in_a_few_lines(rank):
    model = Model()
    follow_the_manual(
        "process_group(g)",
        DistributedDataParallel=DistributedDataParallel,
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5),
        loss_of=lambda ddp, step, rank, size: ddp(torch.ones(1))["loss"],
        steps=2,
    )
    return model.weight.item()


def test_the_fault_tolerant_loop_trains(run, url, job):
    assert run(train_in_a_few_lines, 1, env={"PGCOMM_URL": url, "PGCOMM_JOB": job}) == [-0.25]
