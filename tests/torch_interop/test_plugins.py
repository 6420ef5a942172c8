"""The entry points, the store and `init_method="pgcomm://"`."""

import os
import random
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import pgcomm
import pgcomm.torch
from pgcomm.torch._init_method import _parse
from tests.support.daemon import Daemon
from tests.torch_interop.forking import init
from tests.torch_interop.test_tcpstore import stock_server


def python(code, **env):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_torch_knows_the_back_end_but_imports_pgcomm_only_to_use_it():
    code = """if True:
        import sys, torch, torch.distributed as dist
        print("pgcomm" in sys.modules)
        dist.init_process_group("pgcomm", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        print(dist.get_backend())
    """
    assert python(code) == "False\npgcomm\n"


def test_importing_pgcomm_torch_is_enough_and_importing_pgcomm_leaves_torch_alone():
    code = """if True:
        import sys, pgcomm
        print("torch" in sys.modules)
        import pgcomm.torch, torch.distributed as dist
        print(dist.Backend.PGCOMM)
    """
    assert python(code, TORCH_DEVICE_BACKEND_AUTOLOAD="0") == "False\npgcomm\n"


def test_a_torch_that_is_too_old_is_refused():
    code = """if True:
        import pytest, torch, torch.distributed as dist
        torch.__version__ = "2.6.0+cu124"
        with pytest.raises(ImportError, match="needs torch 2.7 or later, and this is 2.6.0"):
            dist.init_process_group("pgcomm", store=dist.HashStore(), rank=0, world_size=1)
    """
    python(code)


def test_an_exit_hook_that_was_registered_first_can_still_use_the_group(url):
    code = """if True:
        import atexit
        atexit.register(lambda: print(dist.all_reduce(torch.ones(1), async_op=True).wait()))
        import torch, torch.distributed as dist
        dist.init_process_group("pgcomm", store=dist.HashStore(), rank=0, world_size=1)
    """
    assert python(code, PGCOMM_URL=url) == "True\n"


def test_liveness_comes_from_the_environment(monkeypatch):
    assert pgcomm.torch.Options().liveness == 60
    monkeypatch.setenv("PGCOMM_LIVENESS", " 600 ")
    assert (pgcomm.torch.Options().liveness, pgcomm.torch.Options(liveness=5).liveness) == (600, 5)
    for wrong in ("10m", "0", "nan"):
        monkeypatch.setenv("PGCOMM_LIVENESS", wrong)
        with pytest.raises(ValueError, match=f"PGCOMM_LIVENESS is '{wrong}': it must be a number of seconds"):
            pgcomm.torch.Options()


def test_the_entry_point_swallows_a_failure_that_the_import_shows(monkeypatch):
    import pgcomm_autoload

    monkeypatch.setattr(dist, "is_available", lambda: False)
    pgcomm_autoload.on_torch_import()
    with pytest.raises(ImportError, match="no torch.distributed"):
        pgcomm_autoload.register()


def answers(store):
    rng, log = random.Random(3), []
    for _ in range(400):
        key, (first, second) = rng.choice("abc"), rng.choices([b"1", b"22", b""], k=2)
        match rng.randrange(8):
            case 0:
                store.multi_set([key, "d"], [first, second])
            case 1:
                store.append(key, first)
            case 2:
                log.append(store.compare_set(key, first, second))
            case 3:
                log.append(store.add(f"{key} count", 2))
            case 4 | 5:
                log.append(store.delete_key(key))
            case 6:
                log.append(store.check([key, "d"]) and store.multi_get([key, "d"]))
            case 7:
                log.append((store.check([key]) and store.clone().get(key), store.num_keys()))
    return log


def test_the_store_answers_as_a_tcpstore_does_when_called_from_cpp(url, job):
    store = pgcomm.torch.Store(url, job=job)
    assert answers(dist.PrefixStore("p", store)) == answers(dist.PrefixStore("p", stock_server()))
    store.close()


def test_the_stores_timeouts_and_queues(url, job):
    store = pgcomm.torch.Store(url, job=job)
    prefixed = dist.PrefixStore("p", store)
    with pytest.raises(dist.DistStoreError, match="p/absent"):
        prefixed.wait(["absent"], timedelta(seconds=0.01))
    store.queue_push("queue", "item")
    assert store.queue_pop("queue") == b"item"
    with pytest.raises(dist.QueueEmptyError):
        store.queue_pop("queue", block=False)
    prefixed.set_timeout(timedelta(seconds=0.01))
    with pytest.raises(pgcomm.StoreTimeout):
        prefixed.get("absent")
    store.close()
    with pytest.raises(TypeError, match="timedelta"):
        pgcomm.torch.Store(url, job=job, timeout=5)


def test_the_store_rides_out_a_restart_of_the_daemon(tmp_path):
    with Daemon("--state", tmp_path / "state") as first:
        ours = pgcomm.torch.Store(first.url, job="restart")
        store, got = dist.PrefixStore("p", ours), []
        assert store.add("count", 1) == 1
        waiter = threading.Thread(target=lambda: got.append(store.get("later")))
        waiter.start()
    with Daemon("--state", tmp_path / "state", listen=first.url):
        assert store.add("count", 1) == 2
        store.set("later", "here")
        waiter.join()
        ours.close()
    assert got == [b"here"]


def meet_three_times(rank, init_method):
    totals = []
    for late, backend in enumerate(["gloo", "gloo", "pgcomm"]):
        time.sleep(0.3 * (rank == late))  # the other rank would now find a stale address, if there were one
        init(backend, init_method=init_method)
        totals.append(torch.ones(1))
        dist.all_reduce(totals[-1])
        dist.destroy_process_group()
    return [total.item() for total in totals]


def test_the_init_method_gives_each_start_fresh_keys(run, url, job):
    for _ in range(2):
        assert run(meet_three_times, 2, f"{url}/{job}") == [[2, 2, 2]] * 2


def meet_as_the_environment_says(rank):
    os.environ.update(SLURM_PROCID=str(rank), SLURM_NTASKS="2", SLURM_JOB_ID="7", SLURM_STEP_ID="0")
    dist.init_process_group("pgcomm", init_method="pgcomm://")
    dist.barrier()
    return dist.get_rank(), dist.get_world_size()


def test_the_init_method_takes_what_it_lacks_from_the_launcher(run, url):
    assert run(meet_as_the_environment_says, 2, env={"PGCOMM_URL": url}) == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("pgcomms://a:1,b:2/my%20job?rank=1&world_size=2", ("pgcomms://a:1,pgcomms://b:2", "my job", 1, 2)),
        ("pgcomm://[::1]:5?world_size=-1", ("pgcomm://[::1]:5", None, None, None)),
        ("pgcomm:/job", (None, "job", None, None)),
        ("pgcomms:/job", ("pgcomms://127.0.0.1:29600", "job", None, None)),
    ],
)
def test_urls(url, parts):
    assert _parse(url) == parts


def test_an_unknown_query_is_refused():
    with pytest.raises(ValueError, match="token=x: it takes only"):
        dist.init_process_group("gloo", init_method="pgcomm://127.0.0.1:1/job?token=x", rank=0, world_size=1)
