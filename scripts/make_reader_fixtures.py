"""Write the files in tests/data/unusual, each with what PyTorch or NumPy holds for it.

Needs torch and numpy. Run it from the repository's root.
"""

import collections
import dataclasses
import hashlib
import io
import json
import shutil
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.distributed.checkpoint import hf_storage, state_dict_saver

FOLDER = Path("tests/data/unusual")
TORCH = f"torch {torch.__version__}"
NUMPY = f"numpy {np.__version__}"


class Settings(dict[str, Any]):
    """A subclass of dict, as training frameworks use for hyperparameters."""


class Tagged(torch.Tensor):
    """A subclass of Tensor that adds no data."""


@dataclasses.dataclass
class Tracker:
    """An object that a reader cannot know."""

    decay: float
    shadow: torch.Tensor


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.copy_(tensor.detach().as_subclass(torch.Tensor).reshape(-1))
    digest = hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()
    return {"dtype": str(tensor.dtype), "shape": list(tensor.shape), "sha256": digest}


def expect(name: str, tensors: dict[str, torch.Tensor], **fields: Any) -> None:
    fields["tensors"] = {key: describe(tensor) for key, tensor in tensors.items()}
    text = json.dumps(fields, indent=1, ensure_ascii=False)
    (FOLDER / f"{name}.expected.json").write_text(text + "\n", encoding="utf-8")


def save(name: str, content: object, legacy: bool = False, protocol: int = 2) -> dict[str, Any]:
    """Save with torch, and return the first fields of the expectation."""
    torch.save(
        content, FOLDER / name, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy
    )
    return {
        "written_by": f"{TORCH} torch.save, pickle_protocol={protocol}",
        "format": "torch-legacy" if legacy else "torch-zip",
    }


def protocols() -> None:
    """The same nested checkpoint in every protocol, zipped and not."""
    weight = torch.randn(3, 4)
    tagged = torch.randn(2).as_subclass(Tagged)
    noted = torch.nn.Parameter(torch.randn(2))
    vars(noted)["note"] = "kept by the pickle"
    moments = {0: torch.randn(2), -7: torch.randn(1), 2**40: torch.randn(())}
    content: dict[str, Any] = {
        "model": collections.OrderedDict(weight=weight, again=weight, turned=weight.t()),
        "state": moments,
        "pair": ("text", noted),
        "grid": collections.defaultdict(list, {(1, 2): [tagged]}),
        "settings": Settings(rate=0.5, size=torch.Size([2, 3])),
        "milestones": collections.Counter([30]),
        "huge": 2**63 + 1,
        "names": {"only"},
        "raw": [b"\x00\xff", b"", bytearray(b"\x80")],
        "numpy": [np.float32(0.5), np.bool_(True), np.str_("é"), np.array([1, -2], ">i2")],
        "image": np.zeros((2, 2)),
        "tracker": Tracker(0.25, torch.randn(2)),
    }
    content["itself"] = content
    tensors = {f"model.{key}": tensor for key, tensor in content["model"].items()}
    tensors |= {f"state.{key}": tensor for key, tensor in moments.items()}
    tensors |= {"pair.1": noted, "grid.(1, 2).0": tagged}
    values = {
        "pair.0": "text",
        "settings": {"rate": 0.5, "size": [2, 3]},
        "milestones.30": 1,
        "huge": 2**63 + 1,
        "names": ["only"],
        "raw": [[0, 255], [], [128]],
        "numpy": [0.5, True, "é", [1, -2]],
        "tracker.decay": 0.25,
    }
    objects = {
        "image": "numpy.ndarray",
        "tracker": "__main__.Tracker",
        "tracker.shadow": "tensor inside __main__.Tracker",
        "itself": "circular reference",
    }
    ties = [["model.weight", "model.again"]]
    for protocol, legacy in [(2, False), (3, False), (5, False), (2, True), (4, True)]:
        name = f"pt-protocol{protocol}{'-legacy' if legacy else ''}.pt"
        fields = save(name, content, legacy, protocol)
        expect(name, tensors, **fields, values=values, objects=objects, ties=ties)


def unreadable_tensors() -> None:
    """Tensors that are not plain arrays of real numbers, around one that is."""
    complex_tensor = torch.randn(2, dtype=torch.complex64)
    content = {
        "complex": complex_tensor.conj(),
        "negated": complex_tensor.clone().conj().imag,
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.randn(3), 0.1, 0, torch.qint8),
        "meta": torch.empty(2, device="meta"),
        "scales": torch.zeros(2, dtype=torch.float8_e8m0fnu),
        "plain": torch.randn(2),
    }
    objects = {
        "complex": "ComplexFloatStorage tensor",
        "negated": "tensor with a negative or conjugate bit",
        "sparse": "sparse tensor",
        "quantized": "quantized tensor",
        "meta": "meta tensor",
        "scales": "float8_e8m0fnu tensor",
    }
    for name, legacy in [("pt-unreadable.pt", False), ("pt-unreadable-legacy.pt", True)]:
        expect(name, {"plain": content["plain"]}, **save(name, content, legacy), objects=objects)


def whole_module() -> None:
    """A pickled module reads as its state_dict, in the format that also stores source code."""
    module = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.ReLU())
    module.register_buffer("cache", torch.ones(2), persistent=False)
    module.register_buffer("mean", torch.randn(2))
    name = "pt-module-legacy.pt"
    with mock.patch("torch.serialization.get_source_lines_and_file", return_value=([], 0, "")):
        fields = save(name, {"net": module}, legacy=True)
    objects = {"net.cache": "non-persistent buffer"}
    expect(name, module.state_dict(prefix="net."), **fields, objects=objects)


def rezipped() -> None:
    """What a zip tool makes of a file, and what a big-endian machine writes."""
    base = torch.randn(4, 6)
    content = {"base": base, "column": base[:, 2], "tail": base[2:]}
    original = io.BytesIO()
    torch.save(content, original)
    for name, method in [("pt-deflated.pt", zipfile.ZIP_DEFLATED), ("pt-big-endian.pt", 0)]:
        with zipfile.ZipFile(original) as old, zipfile.ZipFile(FOLDER / name, "w") as new:
            for member in old.namelist():
                data = old.read(member)
                if "big" in name and member.endswith("/byteorder"):
                    data = b"big"
                elif "big" in name and "/data/" in member:
                    data = np.frombuffer(data, "<f4").astype(">f4").tobytes()
                new.writestr(zipfile.ZipInfo(member), data, method)
        how = f"{TORCH} torch.save, members rewritten with zipfile"
        expect(name, torch.load(FOLDER / name), written_by=how, format="torch-zip")


def torchscript() -> None:
    """Only the archive's outline: its code and debug records hold local paths."""
    original = io.BytesIO()
    torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), original)
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(FOLDER / "bad-script.pt", "w") as new:
        for member in old.namelist():
            if "/code/" not in member:
                new.writestr(zipfile.ZipInfo(member), old.read(member))
    how = f"{TORCH} torch.jit.save, without code/"
    expect("bad-script.pt", {}, written_by=how, format="invalid", error="TorchScript")


def npz() -> None:
    """Zip64 records throughout, and every kind of array that is not a tensor."""
    numbers = np.arange(24).reshape(2, 3, 4)
    tensors = {"layer.W": numbers.astype("<f4"), "turned": numbers.astype("<i2")}
    arrays: dict[str, Any] = {
        "layer/W": tensors["layer.W"],
        "turned": np.asfortranarray(numbers.astype(">i2")),
        "title": np.array("größe", ">U9"),
        "unset": np.array(None),
        "labels": np.array(["a", "b"]),
        "config": np.array({"a": 1}),
        "complex": np.zeros(1, "<c8"),
        "records": np.zeros(1, [("a", "<f4")]),
    }
    objects = {
        "labels": "NumPy array of strings",
        "config": "NumPy array of pickled Python objects",
        "complex": "NumPy array of dtype `<c8`",
        "records": "NumPy array of dtype `[('a', '<f4')]`",
    }
    with mock.patch("zipfile.ZIP64_LIMIT", 0):
        np.savez(FOLDER / "np-zip64.npz", **arrays)
    expect(
        "np-zip64.npz",
        {key: torch.from_numpy(array) for key, array in tensors.items()},
        written_by=f"{NUMPY} savez, with zipfile.ZIP64_LIMIT = 0",
        format="npz",
        values={"title": "größe", "unset": None},
        objects=objects,
    )


def hidden_data() -> None:
    """Tensor data in each place that has no key, and references that hide nothing."""
    weight = torch.randn(4)
    noted = torch.nn.Parameter(torch.randn(2))
    vars(noted)["scales"] = torch.randn(2)
    settings = Settings(rate=0.5)
    vars(settings)["mean"] = np.ones((2, 2))
    shared = Tracker(0.5, torch.randn(2))
    recurrent = torch.nn.RNN(1, 1, bias=False)
    flat = torch.randn(6)
    content = {
        "weight": weight,
        "noted": noted,
        "settings": settings,
        "first": collections.UserList([shared]),
        "second": collections.UserList([shared]),
        "harmless": Tracker(0.5, weight[1:]),
        "rnn": recurrent,
        "front": flat[:2],
        "back": Tracker(0.5, flat[2:]),
        "storage": torch.randn(2).untyped_storage(),
        "ragged": np.array([np.ones(1), np.ones(2)], dtype=object),
        "words": np.array([["a"], ["b"]]),
    }
    tensors = {"weight": weight, "noted": noted, "front": flat[:2]}
    tensors |= recurrent.state_dict(prefix="rnn.")
    # Protocol 2 names a class as Python 2 did.
    objects = {
        "noted.__dict__": "tensor inside torch._utils._rebuild_parameter_with_state",
        "settings.__dict__": "numpy.ndarray inside __main__.Settings",
        "first": "UserList.UserList",
        "first.data": "tensor inside UserList.UserList",
        "second": "UserList.UserList",
        "second.data": "tensor inside UserList.UserList",
        "harmless": "__main__.Tracker",
        "back": "__main__.Tracker",
        "back.shadow": "tensor inside __main__.Tracker",
        "storage": "torch.Storage",
        "ragged": "numpy.ndarray inside numpy.ndarray",
        "words": "numpy.ndarray",
    }
    for name, legacy in [("pt-hidden.pt", False), ("pt-hidden-legacy.pt", True)]:
        expect(name, tensors, **save(name, content, legacy), objects=objects)


def without_checksums() -> None:
    content = {"weight": torch.randn(4)}
    torch.serialization.set_crc32_options(False)
    fields = save("pt-no-crc.pt", content)
    torch.serialization.set_crc32_options(True)
    expect("pt-no-crc.pt", content, **fields)


def undistributed() -> None:
    """Whole tensors, from the writer that also writes ranks' parts."""
    content = {"weight": torch.randn(2, 2)}
    with tempfile.TemporaryDirectory() as written:
        writer = hf_storage.HuggingFaceStorageWriter(written)
        state_dict_saver.save(content, storage_writer=writer, no_dist=True)
        shutil.copytree(written, FOLDER / "dcp-whole", dirs_exist_ok=True)
    how = f"{TORCH} distributed.checkpoint.save, HuggingFaceStorageWriter"
    expect("dcp-whole", content, written_by=how, format="safetensors")


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    for write in [protocols, unreadable_tensors, whole_module, rezipped, torchscript, npz]:
        write()
    for write in [hidden_data, without_checksums, undistributed]:
        write()


if __name__ == "__main__":
    main()
