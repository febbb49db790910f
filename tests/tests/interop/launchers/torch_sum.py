"""An ordinary PyTorch program, which knows nothing of its launcher."""

import os
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
dist.destroy_process_group()
if "--fail-once" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(3)
sys.stdout.write(f"torch sum {total.item()} on local rank {os.environ['LOCAL_RANK']}\n")
