"""A whole reinforcement-learning loop on one machine's CPUs. Needs aiohttp, torch and transformers.

    pgserver &
    python examples/rl_loop.py

It starts a two-rank FSDP2 trainer (rl_trainer.py) and two HTTP servers (rl_server.py), one of which is cut
over two ranks. The other is killed while it receives version 2, and is started again. The trainer goes on,
and the new server gets the newest weights as soon as it is up.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).parent


def main(args: argparse.Namespace) -> int:
    environment = os.environ | {
        "PGCOMM_URL": args.url,
        "PGCOMM_JOB": f"rl-{os.getpid()}",
        "OMP_NUM_THREADS": "1",
    }

    with contextlib.ExitStack() as running:

        def start(ranks: int, script: str, *options: object) -> subprocess.Popen[bytes]:
            program = [FOLDER / script, "--model", args.model, *options]
            command = [sys.executable, "-m", "pgcomm", "run", "-n", ranks, *program]
            process = running.enter_context(subprocess.Popen(list(map(str, command)), env=environment))
            running.callback(process.terminate)
            return process

        start(2, "rl_server.py", "--id", "pair")
        single = start(1, "rl_server.py", "--id", "single", "--kill-at", 2)
        trainer = start(2, "rl_trainer.py", "--servers", 2, "--steps", args.steps, "--lr", args.lr)
        while trainer.poll() is None and single.poll() is None:
            time.sleep(0.1)
        if trainer.poll() is None:
            print("the server 'single' is dead: starting it again", flush=True)
            start(1, "rl_server.py", "--id", "single")
        return trainer.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of Llama's kind")
    parser.add_argument("--url", default=os.environ.get("PGCOMM_URL", "pgcomm://127.0.0.1:29600"))
    sys.exit(main(parser.parse_args()))
