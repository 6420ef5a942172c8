import numpy as np
import pytest

import pgcomm
from tests.client.sync.states import assert_same, awkward_state


async def every_kind_of_receiver(g):
    wanted, told = awkward_state(1), []
    ours = awkward_state(g.rank)
    if g.rank == 2:
        ours = None
    elif g.rank == 3:  # other layouts than the root's, and nothing tied
        ours = {name: np.array(array, order="F") for name, array in ours.items()}
    got = await pgcomm.broadcast_state(g, ours, root=1, progress=lambda *both: told.append(both))

    assert_same(got, wanted)
    assert ours is None or all(got[name] is ours[name] for name in ours)
    if ours is None:
        assert got["head"] is got["embedding"]
        assert all(got[name].strides == wanted[name].strides for name in ("large columns", "channels"))
    total = sum(array.nbytes for array in wanted.values()) - wanted["head"].nbytes - wanted["gain"].nbytes
    assert told == sorted(told) and told[-1] == (total, total)
    assert 3 < len(told) < 20  # large arrays go in pieces, and small ones together


def test_receivers_in_place_or_not_get_every_kind_of_array(ranks):
    ranks(4).run(every_kind_of_receiver)


async def views_of_one_buffer(g):
    def views(flat):
        return {"flat": flat, "first": flat[:4], "odd": flat[1::2]}

    wanted = np.arange(8.0)
    ours = views(wanted * (g.rank == 0))
    await pgcomm.broadcast_state(g, ours)
    assert_same(ours, views(wanted))
    with pytest.raises(ValueError, match="overlap"):
        g.broadcast_many(list(ours.values()), root=1 - g.rank)
    await g.broadcast_many([ours["flat"][::2], ours["odd"]])


def test_a_state_may_overlap_itself_where_a_list_may_not(ranks):
    ranks(2).run(views_of_one_buffer)


def state(value, **changes):
    arrays = {"a": np.full(3, value), "b": np.full(3, value), "c": np.full((2, 3), value)}
    return {name: array for name, array in (arrays | changes).items() if array is not None}


def misfits():
    tied = np.zeros(3)
    return {
        "shape of 'c'": state(0.0, c=np.zeros((3, 2))),
        "dtype of 'c'": state(0.0, c=np.zeros((2, 3), np.int64)),
        "presence of 'c'": state(0.0, c=None),
        "presence of 'd'": state(0.0, d=np.zeros(1)),
        "memory of 'b'": state(0.0, a=tied, b=tied),
    }


async def misfit(g, words):
    ours = [state(1.0), state(0.0), misfits()[words]][g.rank]
    with pytest.raises(pgcomm.MismatchError, match=words) as caught:
        await pgcomm.broadcast_state(g, ours)
    assert caught.value.ranks == [2]
    assert g.rank == 0 or not any(array.any() for array in ours.values())


def test_a_misfit_is_a_mismatch_on_all_before_a_byte_is_written(ranks):
    three = ranks(3)
    for words in misfits():
        three.run(misfit, words)


async def root_without_a_state(g):
    with pytest.raises(pgcomm.MismatchError if g.rank else ValueError):
        await pgcomm.broadcast_state(g, None)
    with pytest.raises(pgcomm.MismatchError):
        await g.barrier()


def test_a_refused_call_does_not_leave_the_others_waiting(ranks):
    ranks(2).run(root_without_a_state)


async def progress_raises(g):
    def progress(done, total):
        if g.rank == 1:
            raise KeyError("no bar")

    large = {str(number): np.zeros(2**21) for number in range(8)}
    with pytest.raises(KeyError if g.rank else pgcomm.PeerError, match="no bar"):
        await pgcomm.broadcast_state(g, large, progress=progress)


def test_a_rank_that_stops_halfway_tells_the_others(ranks):
    ranks(2).run(progress_raises)


def torch_modules(g):
    import torch

    def build(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Embedding(700, 400), torch.nn.Conv2d(3, 4, 2), torch.nn.BatchNorm2d(4)]
        net = torch.nn.Sequential(*layers, torch.nn.Linear(400, 700))
        net[3].weight = net[0].weight
        return net.to(torch.bfloat16, memory_format=torch.channels_last)

    net, wanted = build(g.rank), build(0).state_dict()
    pgcomm.blocking.broadcast_state(g, net.state_dict())
    torch.testing.assert_close(net.state_dict(), wanted, rtol=0, atol=0)

    new = pgcomm.blocking.broadcast_state(g, None if g.rank else wanted, like=torch.empty(0))
    torch.testing.assert_close(new, wanted, rtol=0, atol=0, check_stride=True)
    assert new["3.weight"].data_ptr() == new["0.weight"].data_ptr()

    as_numpy = pgcomm.blocking.broadcast_state(g, None if g.rank else wanted)
    if g.rank:
        assert as_numpy["1.weight"].dtype.name == "bfloat16"
        assert as_numpy["1.weight"].astype(float).tolist() == wanted["1.weight"].tolist()


def test_torch_tensors_in_place_as_new_tensors_and_as_numpy(ranks):
    ranks(2).run(torch_modules)
