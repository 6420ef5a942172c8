"""What `pgcomm run` makes of failures that spread through a group."""

import re

import pytest

from tests.client.cli.commands import PGCOMM, run, write_script

# The rank at fault is the last to exit: it lingers until the launcher has seen its peers fail.
SLOW_CULPRIT = """
    import asyncio, os, sys, time, pgcomm

    async def main():
        async with pgcomm.join({arguments}) as g:
            peers.extend(member.pid for member in await g.members() if member.pid != os.getpid())
            await g.barrier()
            if guilty:
                raise KeyError("no such layer")
            await g.barrier()

    guilty, peers = os.environ["RANK"] == "1", []
    try:
        asyncio.run(main())
    except pgcomm.PeerError:
        {on_peer_error}
    finally:
        while guilty and any(os.path.exists(f"/proc/{{pid}}") for pid in peers):
            time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("arguments", "on_peer_error"), [("", "raise"), ("min_size=3, max_size=3", "sys.exit(9)")]
)
def test_the_first_cause_is_the_rank_at_fault_not_the_first_to_exit(tmp_path, arguments, on_peer_error):
    script = write_script(tmp_path, SLOW_CULPRIT.format(arguments=arguments, on_peer_error=on_peer_error))
    result = run(*PGCOMM, "run", "-n", 3, "--grace", 60, script, status=1)
    ending = result.stderr[result.stderr.index("first cause") :]
    assert re.match(r"first cause: rank 1 \(pid \d+\) exited with status 1:\n    Traceback", ending)
    assert ending.endswith("\n    KeyError: 'no such layer'\n")


def test_a_restarted_rank_takes_its_place_beside_the_survivor(tmp_path):
    script = """
        import asyncio, os, signal, numpy, pgcomm

        async def main():
            restarts = int(os.environ["PGCOMM_RESTART_COUNT"])
            async with pgcomm.join() as g:
                if g.rank == 1 and not restarts:
                    os.kill(os.getpid(), signal.SIGKILL)
                try:
                    everyone = await g.all_gather(numpy.array(restarts))
                except pgcomm.PeerError:
                    g = await g.regroup()
                    everyone = await g.all_gather(numpy.array(restarts))
                print("restarts", everyone)

        asyncio.run(main())
    """
    result = run(*PGCOMM, "run", "-n", 2, "--max-restarts", 1, write_script(tmp_path, script))
    assert sorted(result.stdout.splitlines()) == ["[0] restarts [0 1]", "[1] restarts [0 1]"]
