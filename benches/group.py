"""PyTorch's side of `group.rs`: two ranks on gloo. Prints the seconds of each round as JSON."""

import json
import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.multiprocessing.spawn import spawn

RANKS = 2
ROUNDS = 7


def run_rank(rank: int, file: str, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    model = {key: tensor.clone() for key, tensor in load_file(file).items()}
    flat = torch.cat([tensor.flatten() for tensor in model.values()])
    parts = {
        key: distribute_tensor(tensor, mesh, [Shard(0)]) if key.endswith(".weight") else tensor
        for key, tensor in model.items()
    }
    works: dict[str, Callable[[], object]] = {
        "Average": lambda: dist.all_reduce(flat),
        "Broadcast": lambda: dist.broadcast(flat, 0),
        "Sharded save": lambda: save(parts, checkpoint_id=f"{folder}/torch"),
        "Sharded load": lambda: load(parts, checkpoint_id=f"{folder}/torch"),
    }
    times: dict[str, list[float]] = {}
    for _ in range(ROUNDS):
        for name, work in works.items():
            torch.ones_like(flat)  # As `reclaim_from_host` in group.rs.
            dist.barrier()
            start = time.perf_counter()
            work()
            dist.barrier()
            times.setdefault(f"{name}, PyTorch", []).append(time.perf_counter() - start)
    if rank == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["PYTHONWARNINGS"] = "ignore"
    spawn(run_rank, tuple(sys.argv[1:]), RANKS)  # type: ignore[no-untyped-call]
