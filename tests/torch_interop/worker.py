"""A script for torchrun. Its arguments are the back end, and what to do in the first attempt."""

import os
import sys
import time

import torch
import torch.distributed as dist

backend, plan = sys.argv[1:]
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if attempt and rank == 0:
    time.sleep(0.5)  # the others would now find its stale address, if there were one
dist.init_process_group(backend)
total = torch.ones(1)
dist.all_reduce(total)
if plan == "crash" and not attempt and rank == 1:
    os._exit(1)
dist.barrier()
os.write(1, f"rank {rank} of {int(total)}, attempt {attempt}, pgcomm {'pgcomm' in sys.modules}\n".encode())
dist.destroy_process_group()
