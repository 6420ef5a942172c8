"""Nested state, such as an optimizer's, and tensors inside objects."""

import dataclasses

import numpy as np
import pytest

import pgcomm


def trainer(seed, steps):
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.BatchNorm1d(128))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    parts = {"model": model, "optimizer": optimizer}
    parts["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(steps):
        train(**parts)
    return parts


def train(model, optimizer, scheduler):
    import torch

    optimizer.zero_grad()
    model(torch.arange(512.0).reshape(4, 128).sin()).pow(3).sum().backward()
    optimizer.step()
    scheduler.step()


def catch_up(g):
    import torch

    torch.set_num_threads(1)
    expected = trainer(0, 3)["model"].state_dict()
    for way in ("a new one", "one that has run", "nothing", "as an object"):
        parts = trainer(g.rank, 2 if g.rank == 0 else way == "one that has run")
        own = {name: part.state_dict() for name, part in parts.items()} | {"step": g.rank}
        if way == "as an object":
            state = g.broadcast_object(own)
        else:
            state = pgcomm.blocking.broadcast_state(g, None if g.rank and way == "nothing" else own)
        if way in ("a new one", "one that has run"):
            assert (
                own["step"] == 0
                and state["model"]["0.weight"].data_ptr() == parts["model"][0].weight.data_ptr()
            )
        assert state["step"] == 0 and state["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        train(**parts)
        torch.testing.assert_close(parts["model"].state_dict(), expected, rtol=0, atol=0)

    odd = [torch.ones(300, 300, dtype=torch.bfloat16).T, torch.tensor(1j).conj(), torch.ones(0, 2).bool()]
    torch.testing.assert_close(g.all_gather_object(odd), [odd, odd])
    with pytest.raises(TypeError, match=r"on meta at \['w'\] cannot travel"):
        g.send_object({"w": torch.ones(1, device="meta")}, 0)


def test_a_rank_takes_over_a_real_model_with_its_optimizer(ranks):
    pytest.importorskip("torch")
    ranks(2).run(catch_up)


async def misspell(g):
    state = {"model": {"w": np.ones(2), "bais" if g.rank else "bias": np.ones(1)}, "step": 1}
    await pgcomm.broadcast_state(g, state)


def test_a_name_that_a_filled_part_lacks_is_a_mismatch(ranks):
    for error in ranks(2).errors(misspell):
        assert isinstance(error, pgcomm.MismatchError) and "model['bias']" in str(error)


@dataclasses.dataclass
class Config:
    pass


async def test_what_cannot_travel_is_refused_with_its_path(url, job):
    async with pgcomm.join(url, job=job, rank=0, size=1) as g:
        with pytest.raises(TypeError, match=r"Config at \['run'\]\['config'\]"):
            await pgcomm.broadcast_state(g, {"run": {"config": Config()}})
        state = {"step": 1}
        state["self"] = state
        with pytest.raises(TypeError, match="in itself"):
            await pgcomm.broadcast_state(g, state)
        assert await pgcomm.broadcast_state(g, {"seen": {1, 2}, "shape": (3,)}) == {
            "seen": {1, 2},
            "shape": (3,),
        }


async def fill_a_vacancy(g):
    state = {"w": None if g.rank else np.arange(2), "b": np.full(1, g.rank)}
    await pgcomm.broadcast_state(g, state)
    return {name: array.tolist() for name, array in state.items()}


def test_none_gets_a_new_array_from_a_flat_state_too(ranks):
    assert ranks(2).run(fill_a_vacancy) == [{"w": [0, 1], "b": [0]}] * 2
