"""Takes one sample of a Python peer. It mirrors `src/job.rs` and `src/fingerprint.rs`."""

import argparse
import gc
import importlib
import importlib.metadata
import json
import mmap
import os
import signal
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict, TypeVar

import numpy
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils.dlpack import from_dlpack

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]
OPEN_FILES: list[object] = []
PACKAGES = {
    "Pytorch": "torch",
    "Runai": "runai_model_streamer",
    "Fastsafetensors": "fastsafetensors",
    "Ztensor": "ztensor",
}


class Job(TypedDict):
    contender: str
    work: str
    source: str
    url: str
    output: str
    reclaim: int
    expected: int
    elements: int
    timeout: int


class Sample(TypedDict):
    seconds: float
    peak: int


def peak_memory() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) << 10


def reclaim_from_host(size: int) -> None:
    if size > 0:
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            for offset in range(0, size, mmap.PAGESIZE):
                memory[offset] = 1


def timed(job: Job, work: Callable[[], T]) -> tuple[T, Sample]:
    gc.disable()  # As timeit does: a collection would charge this work for the imports.
    reclaim_from_host(job["reclaim"])
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_memory()
    signal.alarm(job["timeout"])
    start = time.perf_counter()
    made = work()
    seconds = time.perf_counter() - start
    signal.alarm(0)
    return made, Sample(seconds=seconds, peak=max(peak_memory() - before, 0))


def verify(job: Job, tensors: Tensors) -> None:
    fingerprint = 0
    for key, tensor in tensors.items():
        label = zlib.crc32(f"{key} {list(tensor.shape)}".encode())
        fingerprint += zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, label)
    if fingerprint != job["expected"]:
        raise SystemExit("the tensors differ from the file's")
    maps = Path("/proc/self/maps").read_text()
    if job["work"] != "Map" and os.path.realpath(job["source"]) in maps:
        raise SystemExit("the file is still mapped")


def copies(tensors: Tensors, dtype: torch.dtype = torch.float32) -> Tensors:
    return {key: tensor.to(dtype, copy=True) for key, tensor in tensors.items()}


def load(job: Job) -> Tensors:
    """Copies out of a mapping where PyTorch can, because it does that on all cores."""
    source = job["source"]
    match job["work"]:
        case "LoadTorch":
            return copies(torch.load(source, weights_only=True, mmap=True))
        case "LoadNumpy":
            with numpy.load(source) as arrays:
                return {key: torch.from_numpy(array) for key, array in arrays.items()}
        case "CastBf16":
            return copies(load_file(source), torch.bfloat16)
        case "CastF16":
            return copies(load_file(source), torch.float16)
        case "Map":
            return load_file(source)
        case "Transposed":
            return {
                key: it.t().contiguous() if key.startswith("h.") and it.ndim == 2 else it.clone()
                for key, it in load_file(source).items()
            }
        case "Sharded":
            with safe_open(source, "pt") as file:
                parts = {key: file.get_slice(key) for key in file.offset_keys()}
                return {
                    key: it[: (it.get_shape()[0] + 1) // 2].clone() for key, it in parts.items()
                }
        case _:
            return copies(load_file(source))


def load_dedicated(job: Job) -> Tensors:
    package, source = importlib.import_module(PACKAGES[job["contender"]]), job["source"]
    match job["contender"]:
        case "Runai":
            with package.SafetensorsStreamer() as streamer:
                streamer.stream_file(job["url"] if job["work"] == "LoadS3" else source)
                return dict(streamer.get_tensors())
        case "Fastsafetensors":
            # Its tensors point into a buffer of the file's, so that stays open.
            file = package.fastsafe_open([source], nogds=True, device="cpu")
            OPEN_FILES.append(file)
            return {key: file.get_tensor(key) for key in list(file.keys())}
        case _:
            with package.open(source) as file:
                if job["work"] == "Map":
                    return {it.name: from_dlpack(it) for it in file.values()}
                return {it.name: from_dlpack(it).clone() for it in file.values()}


def save(job: Job, tensors: Tensors) -> None:
    output = Path(job["output"])
    save_file(tensors, output)
    if job["work"] == "SaveSynced":
        for path in (output, output.parent):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)


def layers(tensors: Tensors) -> torch.nn.Module:
    modules = torch.nn.ModuleList(torch.nn.Module() for _ in tensors)
    for index, module in enumerate(modules):
        module.weight = torch.nn.Parameter(tensors[f"layers.{index}.weight"])
    return torch.nn.ModuleDict({"layers": modules})


def run(job: Job) -> Sample:
    importlib.import_module(PACKAGES[job["contender"]])
    match job["work"]:
        case _ if job["contender"] != "Pytorch":
            tensors, sample = timed(job, lambda: load_dedicated(job))
        case "InPlace":
            tensors = {key: torch.ones_like(it) for key, it in load_file(job["source"]).items()}
            _, sample = timed(
                job,
                lambda: [tensors[key].copy_(it) for key, it in load_file(job["source"]).items()],
            )
        case "Move":
            source = load(job)
            tensors, sample = timed(job, lambda: copies(source))
        case "Save" | "SaveSynced":
            tensors = load(job)
            _, sample = timed(job, lambda: save(job, tensors))
        case "Walk":
            model = layers(load(job))
            met, sample = timed(job, lambda: sum(p.numel() for p in model.parameters()))
            if met != job["elements"]:
                raise SystemExit(f"the walk met {met} of {job['elements']} elements")
            tensors = model.state_dict()
        case "Stay":
            model = layers(load(job))
            _, sample = timed(job, lambda: model.to("cpu"))
            tensors = model.state_dict()
        case _:
            tensors, sample = timed(job, lambda: load(job))
    verify(job, tensors)
    return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", type=json.loads)
    parser.add_argument("--job", type=json.loads)
    options = parser.parse_args()
    if endpoint := os.environ.get("AWS_ENDPOINT"):  # Run:ai knows it by other names.
        os.environ["AWS_ENDPOINT_URL"] = os.environ["RUNAI_STREAMER_S3_ENDPOINT"] = endpoint
        os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    if options.version:
        print(PACKAGES[options.version], importlib.metadata.version(PACKAGES[options.version]))
    else:
        print(json.dumps(run(options.job)))


if __name__ == "__main__":
    main()
