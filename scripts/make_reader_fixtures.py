"""Write the files in tests/data/unusual, each with what PyTorch or NumPy holds for it.

Needs torch, numpy and jax. Run it from the repository's root.
"""

import collections
import dataclasses
import enum
import hashlib
import io
import json
import pickle
import shutil
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax.numpy as jnp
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


@dataclasses.dataclass(slots=True)
class Slotted:
    """An object with no `__dict__`."""

    weight: torch.Tensor


class Packed:
    """An object that pickles its state in a form of its own."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight

    def __getstate__(self) -> tuple[int, torch.Tensor]:
        return (2, self.weight)


class Pair(NamedTuple):
    """A tuple with a class."""

    steps: int
    mean: torch.Tensor


class Stage(enum.Enum):
    """A dict's key that a pickle gives no name."""

    TRAIN = 1


class Scripted(torch.nn.Module):
    """A module with each kind of attribute that TorchScript saves."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = torch.nn.Linear(2, 2)
        self.head = torch.nn.Linear(2, 2, bias=False)
        self.head.weight = self.stem.weight
        self.mean = torch.nn.Buffer(torch.randn(2))
        self.shifts = [torch.randn(2)]
        self.tables = {"a": torch.randn(2)}
        self.depth = 3

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.head(self.stem(x))
        return y + self.mean + self.shifts[0] + self.tables["a"]


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.copy_(tensor.detach().as_subclass(torch.Tensor).reshape(-1))
    digest = hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()
    return {"dtype": str(tensor.dtype), "shape": list(tensor.shape), "sha256": digest}


def expect(
    name: str,
    tensors: dict[str, torch.Tensor],
    described: dict[str, Any] | None = None,
    /,
    **fields: Any,
) -> None:
    fields["tensors"] = {key: describe(it) for key, it in tensors.items()} | (described or {})
    text = json.dumps(fields, indent=1, ensure_ascii=False)
    (FOLDER / f"{name}.expected.json").write_text(text + "\n", encoding="utf-8")


def save(name: str, content: object, legacy: bool = False, protocol: int = 2) -> dict[str, Any]:
    """Save with torch, and return the first fields of the expectation."""
    # The legacy format stores each module's source, with its local path.
    with mock.patch("torch.serialization.get_source_lines_and_file", return_value=([], 0, "")):
        torch.save(
            content,
            FOLDER / name,
            pickle_protocol=protocol,
            _use_new_zipfile_serialization=not legacy,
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
    tensors |= {
        "pair.1": noted,
        "grid.(1, 2).0": tagged,
        "tracker.shadow": content["tracker"].shadow,
    }
    tensors["numpy.3"] = torch.tensor([1, -2], dtype=torch.int16)
    tensors["image"] = torch.from_numpy(content["image"])
    values = {
        "pair.0": "text",
        "settings": {"rate": 0.5, "size": [2, 3]},
        "milestones.30": 1,
        "huge": 2**63 + 1,
        "names": ["only"],
        "raw": [[0, 255], [], [128]],
        "numpy.0": 0.5,
        "numpy.1": True,
        "numpy.2": "é",
        "numpy.3": [1, -2],
        "tracker.decay": 0.25,
    }
    objects = {"itself": "circular reference"}
    ties = [["model.weight", "model.again"]]
    for protocol, legacy in [(2, False), (3, False), (5, False), (2, True), (4, True)]:
        name = f"pt-protocol{protocol}{'-legacy' if legacy else ''}.pt"
        fields = save(name, content, legacy, protocol)
        expect(name, tensors, **fields, values=values, objects=objects, ties=ties)


def unreadable_tensors() -> None:
    """Tensors that cannot be read, around one that can."""
    content: dict[str, Any] = {
        "sparse": torch.eye(2).to_sparse(),
        "nibbles": torch.quantize_per_tensor(torch.randn(4), 0.1, 0, torch.quint4x2),
        "meta": torch.empty(2, device="meta"),
        "dates": np.zeros(2, "M8[s]"),
        "masked": np.ma.masked_array([1.0, 2.0], [True, False]),
        "plain": torch.randn(2),
    }
    objects = {
        "sparse": "sparse tensor",
        "nibbles": "4-bit or 2-bit quantized tensor",
        "meta": "meta tensor",
        "dates": "NumPy array of dtype `M8`",
        "masked": "numpy.ma.core._mareconstruct",
    }
    for name, legacy in [("pt-unreadable.pt", False), ("pt-unreadable-legacy.pt", True)]:
        expect(name, {"plain": content["plain"]}, **save(name, content, legacy), objects=objects)


def whole_module() -> None:
    """A pickled module reads as its state_dict, in the format that also stores source code."""
    module = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.ReLU())
    module.register_buffer("cache", torch.ones(2), persistent=False)
    module.register_buffer("mean", torch.randn(2))
    name = "pt-module-legacy.pt"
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


def save_script(name: str, module: torch.nn.Module) -> dict[str, Any]:
    """Leave out the archive's code and debug records, which hold local paths."""
    original = io.BytesIO()
    torch.jit.save(module, original)
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(FOLDER / name, "w") as new:
        for member in old.namelist():
            if "/code/" not in member:
                new.writestr(zipfile.ZipInfo(member), old.read(member))
    return {"written_by": f"{TORCH} torch.jit.save, without code/", "format": "torchscript"}


def torchscript() -> None:
    """A scripted module, and a frozen one, whose weights are the code's constants."""
    module = Scripted()
    fields = save_script("pt-scripted.pt", torch.jit.script(module))
    tensors = module.state_dict() | {"shifts.0": module.shifts[0], "tables.a": module.tables["a"]}
    expect("pt-scripted.pt", tensors, **fields, ties=[["stem.weight", "head.weight"]])

    layer = torch.nn.Linear(2, 3, bias=False).eval()
    fields = save_script("pt-frozen.pt", torch.jit.freeze(torch.jit.script(layer)))
    expect("pt-frozen.pt", {"CONSTANTS.0": layer.weight}, **fields)


def npz() -> None:
    """Zip64 records throughout, and every kind of array that is not a tensor."""
    numbers = np.arange(24).reshape(2, 3, 4)
    tensors: dict[str, Any] = {"layer.W": numbers.astype("<f4"), "turned": numbers.astype("<i2")}
    tensors |= {"complex": np.array([1 + 2j], "<c8"), "wide": np.array([3 - 4j], "<c16")}
    tensors |= {"state.mean": np.arange(2.0), "ragged.0": np.ones(1), "ragged.1": np.ones(2)}
    arrays: dict[str, Any] = {
        "layer/W": tensors["layer.W"],
        "turned": np.asfortranarray(numbers.astype(">i2")),
        "title": np.array("größe", ">U9"),
        "unset": np.array(None),
        "labels": np.array(["a", "b"]),
        "config": np.array({"a": 1}),
        "complex": tensors["complex"],
        "wide": tensors["wide"].astype(">c16"),
        "state": np.array({"mean": tensors["state.mean"], "steps": 3}),
        "ragged": np.array([tensors["ragged.0"], tensors["ragged.1"]], dtype=object),
        "records": np.zeros(1, [("a", "<f4")]),
    }
    objects = {
        "labels": "NumPy array of strings",
        "config": "NumPy array of pickled Python objects",
        "records": "NumPy array of dtype `[('a', '<f4')]`",
    }
    with mock.patch("zipfile.ZIP64_LIMIT", 0):
        np.savez(FOLDER / "np-zip64.npz", **arrays)
    expect(
        "np-zip64.npz",
        {key: torch.from_numpy(array) for key, array in tensors.items()},
        written_by=f"{NUMPY} savez, with zipfile.ZIP64_LIMIT = 0",
        format="npz",
        values={"title": "größe", "unset": None, "state.steps": 3},
        objects=objects,
    )


def hidden_data() -> None:
    """Tensor data in each place that has no key, and references that hide nothing."""
    weight, flat = torch.randn(4), torch.randn(6)
    module = torch.nn.Identity()
    vars(module).update(harmless=weight[1:], back=flat[2:], mean=np.ones((2, 2)))
    recurrent = torch.nn.RNN(1, 1, bias=False)
    content = {
        "weight": weight,
        "front": flat[:2],
        "net": module,
        "rnn": recurrent,
        "stages": {Stage.TRAIN: torch.randn(2)},
        "storage": torch.randn(2).untyped_storage(),
        "words": np.array([["a"], ["b"]]),
    }
    tensors = {"weight": weight, "front": flat[:2]} | recurrent.state_dict(prefix="rnn.")
    beside = "outside the state dict of torch.nn.modules.linear.Identity"
    objects = {
        "net.back": f"tensor {beside}",
        "net.mean": f"numpy.ndarray {beside}",
        "stages.<__main__.Stage>": "tensor under a dict key of type __main__.Stage",
        "storage": "torch.Storage",
        "words": "numpy.ndarray",
    }
    for name, legacy in [("pt-hidden.pt", False), ("pt-hidden-legacy.pt", True)]:
        expect(name, tensors, **save(name, content, legacy), objects=objects)


def inside_objects() -> None:
    """Tensors in each part of an object."""
    keys = "noted noted.__dict__.scales settings.w settings.__dict__.mean first.0.shadow"
    found = {key: torch.randn(2) for key in [*keys.split(), "packed.1", "pair.1", "loop.shadow"]}
    noted = torch.nn.Parameter(found["noted"])
    vars(noted)["scales"] = found["noted.__dict__.scales"]
    settings = Settings(w=found["settings.w"])
    vars(settings).update(settings, mean=found["settings.__dict__.mean"])
    shared = Tracker(0.5, found["first.0.shadow"])
    loop = Tracker(0.25, found["loop.shadow"])
    vars(loop).update(owner=loop, stage=Stage.TRAIN)
    content = {
        "noted": noted,
        "settings": settings,
        "first": collections.UserList([shared]),
        "second": collections.UserDict(again=shared),
        "packed": Packed(found["packed.1"]),
        "pair": Pair(7, found["pair.1"]),
        "loop": loop,
    }
    for protocol in [1, 2, 4]:
        name = f"pt-objects{protocol}.pt"
        # Protocol 1 has no form for slots.
        if protocol > 1:
            content["slotted"] = Slotted(found.setdefault("slotted.weight", torch.randn(2)))
        expect(
            name,
            found,
            **save(name, content, protocol=protocol),
            values={"first.0.decay": 0.5, "packed.0": 2, "pair.0": 7},
            objects={"loop.owner": "circular reference", "loop.stage": "__main__.Stage"},
            ties=[["second.again.shadow", "first.0.shadow"]],
        )


def whole_optimizer() -> None:
    """An optimizer itself, whose state is a dict with the parameters for its keys."""
    layer = torch.nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), momentum=0.5)
    layer.weight.grad = torch.randn(2, 2)
    optimizer.step()
    tensors = layer.state_dict(prefix="net.")
    tensors["optimizer.state.<0>.momentum_buffer"] = optimizer.state[layer.weight][
        "momentum_buffer"
    ]
    expect(
        "pt-optimizer.pt",
        tensors,
        **save("pt-optimizer.pt", {"net": layer, "optimizer": optimizer}),
        values={"optimizer.defaults.momentum": 0.5},
        ties=[["optimizer.param_groups.0.params.0", "net.weight"]],
    )


def computed_tensors() -> None:
    """Tensors whose values are not the stored ones, and the rarer dtypes."""

    def complex_numbers(dtype: torch.dtype = torch.complex64) -> torch.Tensor:
        return torch.randn(3, 2, dtype=dtype)

    def per_channel(axis: int, zero_points: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        scales = torch.rand(len(zero_points), dtype=torch.float64) / 9 + 0.01
        return torch.quantize_per_channel(torch.randn(3, 4, 5), scales, zero_points, axis, dtype)

    content = {
        "complex": complex_numbers(),
        "conjugate": complex_numbers(torch.complex128).conj().t(),
        "negated": complex_numbers().conj().imag,
        "negated_complex": torch._neg_view(complex_numbers()),
        "both": torch._neg_view(complex_numbers().conj()),
        "negated_half": torch._neg_view(torch.tensor([0.0, -1.5], dtype=torch.bfloat16)),
        "negated_integers": torch._neg_view(torch.tensor([0, 5, -32768], dtype=torch.int16)),
        "qint8": torch.quantize_per_tensor(torch.randn(3, 40), 0.037, -3, torch.qint8).t(),
        "quint8": torch.quantize_per_tensor(torch.randn(70), 0.037, 120, torch.quint8),
        "qint32": torch.quantize_per_tensor(torch.randn(5), 1e-4, 7, torch.qint32),
        "rows": per_channel(0, torch.tensor([0, 1, -2]), torch.qint8),
        "middle": per_channel(1, torch.tensor([100, 110, 120, 130]), torch.quint8),
        "embedding": per_channel(0, torch.tensor([100.5, 110.25, 99.1]), torch.quint8),
    }
    content["again"] = content["qint8"]
    tensors = {key: it.dequantize() if it.is_quantized else it for key, it in content.items()}
    ties = [["again", "qint8"]]
    name = "pt-computed-legacy.pt"
    expect(name, tensors, **save(name, content, legacy=True), ties=ties)

    codes = torch.arange(120, 132, dtype=torch.uint8).reshape(4, 3)
    for dtype in ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz"]:
        content[dtype] = tensors[dtype] = codes.clone().view(getattr(torch, dtype))
    content["fp4"] = codes.view(torch.float4_e2m1fn_x2)[::2, 1:]
    content["fp4_turned"] = codes.clone().view(torch.float4_e2m1fn_x2).t()
    fp4 = describe(codes[::2, 1:]) | {"dtype": "F4", "shape": [2, 4]}
    objects = {"fp4_turned": "transposed float4_e2m1fn_x2 tensor"}
    fields = save("pt-computed.pt", content)
    expect("pt-computed.pt", tensors, {"fp4": fp4}, **fields, ties=ties, objects=objects)


def plain_pickles() -> None:
    """Each form that `pickle.dump` gives an array or a tensor."""
    numbers = np.arange(24, dtype="<f4").reshape(2, 3, 4)
    weight = torch.randn(3, 4)
    arrays = {
        "plain": numbers,
        "fortran": np.asfortranarray(numbers),
        "permuted": numbers.transpose(1, 0, 2),
        "mask": numbers > 3,
        "empty": numbers[:0],
        "scale": np.array(0.5),
    }
    content: dict[str, Any] = arrays | {"again": numbers, "big": numbers.astype(">f4"), "step": 3}
    content |= {"jax": jnp.asarray(numbers, jnp.bfloat16), "torch": weight[1:].t()}
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    tensors |= {"big": tensors["plain"], "jax": tensors["plain"].bfloat16()}
    content["qint8"] = torch.quantize_per_tensor(weight, 0.1, 0, torch.qint8)
    content["parameter"] = tensors["parameter"] = torch.nn.Parameter(torch._neg_view(weight[1:]))
    tensors |= {"torch": content["torch"], "qint8": content["qint8"].dequantize()}
    for protocol in [1, 2, 4, 5]:
        name = f"pickle-protocol{protocol}.pkl"
        (FOLDER / name).write_bytes(pickle.dumps(content, protocol))
        how = f"pickle.dump, protocol={protocol}, {NUMPY}, {TORCH}"
        values, ties = {"step": 3, "scale": 0.5}, [["again", "plain"]]
        expect(name, tensors, written_by=how, format="pickle", values=values, ties=ties)


def archives() -> None:
    """A checkpoint as tar and zip tools pack it."""
    content = {"weight": torch.randn(2, 3)}
    saved = io.BytesIO()
    torch.save(content, saved)
    # Too long for a plain tar header.
    files = {"notes.txt": b"hello", f"{'run' * 40}/model.pt": saved.getvalue()}
    with zipfile.ZipFile(FOLDER / "in-deflated.zip", "w") as zipped:
        for name, data in files.items():
            zipped.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    with (
        tarfile.open(FOLDER / "in-pax.tar.gz", "w:gz", format=tarfile.PAX_FORMAT) as pax,
        tarfile.open(FOLDER / "in-gnu.tar.gz", "w:gz", format=tarfile.GNU_FORMAT) as gnu,
    ):
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            pax.addfile(header, io.BytesIO(data))
            gnu.addfile(header, io.BytesIO(data))
    for name in ["in-deflated.zip", "in-pax.tar.gz", "in-gnu.tar.gz"]:
        how = f"{TORCH} torch.save, packed with zipfile or tarfile"
        expect(name, content, written_by=how, format="torch-zip")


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
    for write in [inside_objects, computed_tensors, plain_pickles, archives, whole_optimizer]:
        write()


if __name__ == "__main__":
    main()
