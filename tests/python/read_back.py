"""Has PyTorch, safetensors, transformers and NumPy read paramtree's files, bit for bit.

Usage: read_back.py OUTPUT, where OUTPUT was filled by `todays_files_open` in tests/save.
"""

import json
import math
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

DATA = Path(__file__).parent.parent / "data"

DTYPES = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "bool": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
NOT_IN_NUMPY = {"dtypes.bf16", "dtypes.f8_e4m3", "dtypes.f8_e5m2"}
SCHEDULE = {"Cosine": {"rate": 0.1, "restarts": [-1, 1 << 40], "warm": True, "name": "é"}}

# The dtype's name, the shape and the bytes.
Contents = tuple[str, tuple[int, ...], bytes]


def patterned(dtype: str, *shape: int) -> Contents:
    size = math.prod(shape) * getattr(torch, dtype).itemsize
    modulus = 2 if dtype == "bool" else 251
    return dtype, shape, bytes((n * 37 + size) % modulus for n in range(size))


SAMPLE = {
    **{f"dtypes.{ours}": patterned(theirs, 2, 5) for ours, theirs in DTYPES.items()},
    "embed": patterned("float32", 4, 2, 3),
    "head": patterned("float32", 4, 2, 3),
    "scalar": patterned("float64"),
    "empty": patterned("float32", 0, 3),
}


def tensors(state: Mapping[str, Any]) -> dict[str, Contents]:
    return {
        key: (
            str(value.dtype).removeprefix("torch."),
            tuple(value.shape),
            bytes(value.reshape(-1).view(torch.uint8).tolist()),
        )
        for key, value in state.items()
        if isinstance(value, torch.Tensor)
    }


def files(path: Path) -> list[Path]:
    """The file, or the shards of its index, whose keys must be those that the index lists."""
    if path.exists():
        return [path]
    weight_map = json.loads(Path(f"{path}.index.json").read_text())["weight_map"]
    names = sorted(set(weight_map.values()))
    assert len(names) > 1
    for name in names:
        shard = path.with_name(name)
        state = load_file(shard) if shard.suffix == ".safetensors" else load_torch(shard)
        assert set(tensors(state)) == {key for key, home in weight_map.items() if home == name}
    return [path.with_name(name) for name in names]


def load_torch(path: Path, mmap: bool = False) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(path, weights_only=True, mmap=mmap)
    return state


def check_records(records: Mapping[str, str]) -> None:
    assert records["paramtree.version"] == "1"
    assert json.loads(records["paramtree.value.best"]) == {"$f32": "7fc01234"}


def check_safetensors(path: Path) -> None:
    state, metadata = {}, {}
    for file in files(path):
        state.update(load_file(file))
        with safe_open(file, "pt") as opened:
            assert opened.metadata()["format"] == "pt"
            metadata.update(opened.metadata())
    state["head"] = state[metadata["head"]]
    assert tensors(state) == SAMPLE
    check_records(metadata)
    assert metadata["run"] == "first"
    assert json.loads(metadata["paramtree.value.schedule"]) == SCHEDULE


def check_torch(path: Path, mmap: bool) -> None:
    state = {}
    for file in files(path):
        with zipfile.ZipFile(file) as archive:
            assert archive.testzip() is None
        state.update(load_torch(file, mmap))
    assert tensors(state) == SAMPLE
    assert state["head"].data_ptr() == state["embed"].data_ptr()
    assert state["embed"].data_ptr() % 64 == 0
    assert state["embed"].is_contiguous()
    check_records(state)
    assert (state["step"], state["schedule"]) == (1200, SCHEDULE)
    assert "paramtree.metadata.run" not in state
    with zipfile.ZipFile(files(path)[0]) as archive:
        assert json.loads(archive.read("archive/paramtree.json")) == {
            "paramtree.metadata.run": "first"
        }


def check_npz(path: Path, separator: str) -> None:
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    records = {key: arrays.pop(key).item() for key in list(arrays) if key.startswith("paramtree.")}
    found = {key: (str(a.dtype), a.shape, a.tobytes()) for key, a in arrays.items()}
    assert found == {
        key.replace(".", separator): value
        for key, value in SAMPLE.items()
        if key not in NOT_IN_NUMPY
    }
    check_records(records)
    assert json.loads(records["paramtree.value.schedule"]) == SCHEDULE
    assert records["paramtree.metadata.run"] == "first"


def check_samples(folder: Path) -> None:
    check_safetensors(folder / "sample.safetensors")
    check_safetensors(folder / "sharded/model.safetensors")
    for mmap in (False, True):
        check_torch(folder / "sample.pt", mmap)
        check_torch(folder / "sharded/pytorch_model.bin", mmap)
    check_npz(folder / "sample.npz", ".")
    check_npz(folder / "slashes.npz", "/")


def check_settings(stem: Path) -> None:
    """A tree's settings are stored where no reader takes them for a key."""
    assert list(load_file(stem.with_suffix(".safetensors"))) == ["weight"]
    assert list(load_torch(stem.with_suffix(".pt"))) == ["weight"]
    with np.load(stem.with_suffix(".npz"), allow_pickle=False) as archive:
        assert archive.files == ["weight"]


def load_pretrained(folder: Path) -> dict[str, Contents]:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, local_files_only=True
    )
    model, report = loaded
    assert not any(report.values()), report
    assert model.lm_head.weight is model.transformer.wte.weight
    return tensors(model.state_dict())


def main(output: Path) -> None:
    for folder in (output / "samples", DATA / "fixtures/v1"):
        check_samples(folder)
        print(f"{folder}: PyTorch, safetensors and NumPy agree")
    check_settings(output / "settings")
    original = load_pretrained(DATA / "checkpoints/hf-gpt2-sharded")
    for name in ("once", "twice", "torch"):
        folder = output / "gpt2" / name
        assert len(list(folder.glob("*-of-*"))) > 1
        assert load_pretrained(folder) == original
        print(f"{folder}: transformers agrees")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
