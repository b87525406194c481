"""The trips of gpu_transfer.rs in PyTorch with safetensors. Prints median milliseconds as JSON.

Usage: gpu_transfer.py ROUNDS FILE OUT_FILE
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

rounds, file, out = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
on_host = {key: tensor.clone() for key, tensor in load_file(file).items()}
on_gpu = {key: tensor.cuda() for key, tensor in on_host.items()}
pinned = [tensor.pin_memory() for tensor in on_host.values()]


def milliseconds(trip: Callable[[], object]) -> float:
    """Like every other method, it starts with no GPU memory mapped and no file to replace."""
    torch.cuda.empty_cache()
    out.unlink(missing_ok=True)
    torch.cuda.synchronize()
    start = time.perf_counter()
    _cargo = trip()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


trips: dict[str, Callable[[], object]] = {
    "Up": lambda: [tensor.cuda() for tensor in on_host.values()],
    "Down": lambda: [tensor.cpu() for tensor in on_gpu.values()],
    "PinnedUp": lambda: [tensor.cuda(non_blocking=True) for tensor in pinned],
    "PinnedDown": lambda: [tensor.to("cpu", non_blocking=True) for tensor in on_gpu.values()],
    "Load": lambda: load_file(file, device="cuda:0"),
    "LoadInPlace": lambda: [on_gpu[key].copy_(tensor) for key, tensor in load_file(file).items()],
    "Save": lambda: save_file(on_gpu, str(out)),
}
times = {name: [milliseconds(trip) for _ in range(1 + rounds)] for name, trip in trips.items()}
print(json.dumps({name: statistics.median(each[1:]) for name, each in times.items()}))
