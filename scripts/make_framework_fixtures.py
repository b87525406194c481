"""Write the files in tests/data/frameworks, each with what its own library reads from it.

Needs h5py, flax and onnx. Run it from the repository's root.
"""

import hashlib
import json
from pathlib import Path
from typing import Any
from unittest import mock

import flax  # type: ignore[import-not-found]
import h5py  # type: ignore[import-not-found]
import ml_dtypes
import numpy as np
import onnx  # type: ignore[import-not-found]
from numpy.typing import DTypeLike, NDArray

FOLDER = Path("tests/data/frameworks")
H5PY = f"h5py {h5py.__version__} (HDF5 {h5py.version.hdf5_version})"
RANDOM = np.random.default_rng(0)


def array(dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    numbers = np.asarray(RANDOM.uniform(1, 100, shape))
    return (numbers * (1 - 2j) if np.dtype(dtype).kind == "c" else numbers).astype(dtype)


def describe(tensor: NDArray[Any]) -> dict[str, Any]:
    if tensor.dtype.byteorder == ">":
        tensor = tensor.astype(tensor.dtype.newbyteorder("<"))
    digest = hashlib.sha256(tensor.tobytes()).hexdigest()
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "sha256": digest}


def expect(name: str, tensors: dict[str, NDArray[Any]], **fields: Any) -> None:
    fields["tensors"] = {key: describe(tensor) for key, tensor in tensors.items()}
    text = json.dumps(fields, indent=1, ensure_ascii=False)
    (FOLDER / f"{name}.expected.json").write_text(text + "\n", encoding="utf-8")


def expect_hdf5(name: str, options: str, **fields: Any) -> None:
    """Expect each dataset that `fields` does not list as a value or an object."""
    others = {*fields.get("values", ()), *fields.get("objects", ())}
    tensors = {}

    def add(path: str, item: Any) -> None:
        key = path.replace("/", ".")
        if isinstance(item, h5py.Dataset) and key not in others:
            tensor = np.asarray(item[()])
            tensors[key] = tensor.view(ml_dtypes.bfloat16) if "dtype" in item.attrs else tensor

    with h5py.File(FOLDER / name) as file:
        file.visititems(add)
    expect(name, tensors, written_by=f"{H5PY}, {options}", format="hdf5", **fields)


def with_properties(file: Any, name: str, data: NDArray[Any], properties: Any) -> None:
    """Create a dataset in a way that h5py has no keyword for."""
    datatype, space = h5py.h5t.py_create(data.dtype), h5py.h5s.create_simple(data.shape)
    h5py.Dataset(h5py.h5d.create(file.id, name.encode(), datatype, space, properties))[...] = data


def hdf5_objects(libver: str) -> None:
    """Every kind of element, of layout other than chunks, and of link."""
    name = f"h5-objects-{libver}.h5"
    with h5py.File(FOLDER / name, "w", libver=libver, userblock_size=512) as file:
        # With more than eight links, the newer kind of group moves them to a heap.
        types = file.create_group("types")
        integers = ["i1", "u1", "<i2", ">u2", ">i4", "<u4", "<i8", ">u8"]
        for dtype in [*integers, "<f2", ">f2", ">f4", ">f8", "<c8", ">c8", "<c16"]:
            types[dtype.replace("<", "le_").replace(">", "be_")] = array(dtype, 2, 3)
        types["bool"] = array("f4", 7) > 50
        types.create_dataset("enum", data=[2, 0], dtype=h5py.enum_dtype({"a": 0, "b": 2}, "i2"))
        types["bfloat16"] = array(ml_dtypes.bfloat16, 5).view("V2")
        types["bfloat16"].attrs.update({f"note{n}": n for n in range(9)} | {"dtype": "bfloat16"})
        file["named"] = np.dtype("f4")
        types.create_dataset("of_named", data=array("f4", 3), dtype=file["named"])

        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        with_properties(file, "compact", array("f4", 2, 2), compact)
        file.create_dataset("unwritten", (3, 2), "f4")
        file.create_dataset("unwritten_filled", (300, 301), ">i4", fillvalue=-7)
        file.create_dataset("no_elements", (0, 3), "f4")
        file.create_group("ordered", track_order=True).create_dataset(
            "größe", data=2.5, track_order=True, track_times=True
        )

        file["text"], file["bytes"], file["lazy"] = "naïve", np.bytes_("abc"), h5py.Empty("f")
        file["tied"], file["soft"] = file["compact"], h5py.SoftLink("/unwritten")
        file["ordered/up"], file["dangling"] = file["/"], h5py.SoftLink("nowhere")

        file["labels"] = ["a", "bc"]
        file["records"] = np.zeros(2, [("x", "f4"), ("y", "i4")])
        file["opaque"] = np.zeros(2, "V3")
        file["elsewhere"] = h5py.ExternalLink("other.h5", "/w")
        file.create_dataset("lzf", data=array("f4", 8), compression="lzf")
        file.create_dataset("scaled", data=array("i4", 8), scaleoffset=0)
        file.create_dataset("raw_file", (4,), "f4", external=[("other.bin", 0, 16)])
        file.create_virtual_dataset("virtual", h5py.VirtualLayout((4,), "f4"))
    expect_hdf5(
        name,
        f"libver={libver}, after a user's block",
        values={"text": "naïve", "bytes": "abc", "lazy": None},
        ties=[["tied", "compact"], ["soft", "unwritten"]],
        objects={
            "named": "named datatype",
            "ordered.up": "link to a group that holds it",
            "dangling": "soft link to `nowhere`",
            "labels": "dataset of strings",
            "records": "dataset of records",
            "opaque": "dataset of an opaque type with no name",
            "elsewhere": "link to another file",
            "lzf": "dataset that is encoded with the filter `lzf`",
            "scaled": "dataset that is encoded with the filter `scaleoffset`",
            "raw_file": "dataset whose data lies in other files",
            "virtual": "virtual dataset",
        },
    )


def hdf5_chunks(libver: str) -> None:
    """Every kind of chunk index, with filters and without. The oldest format has only one."""
    name = f"h5-chunks-{libver}.h5"
    filters = {"compression": "gzip", "shuffle": True, "fletcher32": True}
    shapes: dict[str, dict[str, Any]] = {
        "single": {"chunks": (5, 7)},
        "fixed": {"chunks": (2, 3), "maxshape": (9, 20)},
        "extensible": {"chunks": (1, 2), "maxshape": (8, None)},
        "btree": {"chunks": (2, 9), "maxshape": (None, None)},
    }
    with h5py.File(FOLDER / name, "w", libver=libver) as file:
        for key, shape in shapes.items():
            file.create_dataset(f"plain/{key}", data=array(">i2", 5, 7), **shape)
            file.create_dataset(f"filtered/{key}", data=array("f4", 5, 7), **shape, **filters)
        file.create_dataset("complex", data=array("c16", 1, 3, 5), chunks=(1, 2, 2), **filters)
        file.create_dataset("odd_bytes", data=array("u1", 7), chunks=(3,), fletcher32=True)

        implicit = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        implicit.set_chunk((2, 2))
        implicit.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with_properties(file, "implicit", array("f8", 3, 5), implicit)
        # netCDF's order, with the checksum inside the compressed stream.
        inside = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        inside.set_chunk((3,))
        inside.set_fletcher32()
        inside.set_shuffle()
        inside.set_deflate(4)
        with_properties(file, "checksum_first", array("f8", 7), inside)
        skipping = file.create_dataset("filter_skipped", (8,), "i2", chunks=(4,), compression=4)
        skipping[:4] = 3
        skipping.id.write_direct_chunk((4,), array("i2", 4).tobytes(), filter_mask=1)

        # Enough chunks for B-trees of two levels, and for arrays with some pages unwritten.
        file.create_dataset("deep", data=array("u1", 10, 10), chunks=(1, 1), maxshape=(None, None))
        for key, size, limit in [("sparse_fixed", 3000, 3000), ("sparse_growing", 140_000, None)]:
            sparse = file.create_dataset(
                key, (size,), "u1", chunks=(1,), maxshape=(limit,), fillvalue=9
            )
            for place in [0, 5, 300, 2500, size - 1]:
                sparse[place] = place % 7
    expect_hdf5(name, f"libver={libver}")


def flax_files() -> None:
    tensors = {
        "kernel": array("f4", 13, 3, 5),
        "half": array(ml_dtypes.bfloat16, 9, 5),
        "flags": array("f4", 70) > 50,
        "waves": array("c8", 3),
        "narrow": array(ml_dtypes.float8_e4m3fn, 4),
        "empty": array("i8", 0, 2),
    }
    values = {"rate": -0.5, "offset": -40_000, "on": True, "config": {"name": "x" * 40}, "none": {}}
    scalars = {"seen": np.int32(-7), "loss": np.float32(0.25), "root": 1 - 2j}
    tree = {"params": tensors, "int4": array("i1", 4).astype(ml_dtypes.int4), **values, **scalars}
    # Flax cuts arrays of more than 1 GiB. With a lower limit, the same code cuts these.
    with mock.patch.object(flax.serialization, "MAX_CHUNK_SIZE", 64):
        (FOLDER / "flax-chunked.msgpack").write_bytes(flax.serialization.msgpack_serialize(tree))
    restored = flax.serialization.msgpack_restore((FOLDER / "flax-chunked.msgpack").read_bytes())
    expect(
        "flax-chunked.msgpack",
        {f"params.{key}": tensor for key, tensor in restored["params"].items()},
        written_by=f"Flax {flax.__version__} msgpack_serialize, with MAX_CHUNK_SIZE = 64",
        format="flax-msgpack",
        values=values | {"seen": -7, "loss": 0.25, "root": [1.0, -2.0]},
        objects={"int4": "array of dtype `int4`"},
    )

    bare = array("f4", 2, 3)
    (FOLDER / "flax-bare.msgpack").write_bytes(flax.serialization.to_bytes(bare))
    written_by = f"Flax {flax.__version__} to_bytes of one array"
    expect("flax-bare.msgpack", {"": bare}, written_by=written_by, format="flax-msgpack")


def onnx_file() -> None:
    """Subgraphs, the rarer types in their typed fields, and tensors that cannot be read."""
    helper, tensors = onnx.helper, {}

    def typed(name: str, data: NDArray[Any], key: str = "") -> Any:
        kind = helper.np_dtype_to_tensor_dtype(data.dtype)
        tensor = helper.make_tensor(name, kind, data.shape, data.flatten())
        tensors[key or name] = onnx.numpy_helper.to_array(tensor)
        return tensor

    def branch(name: str, *more: Any) -> Any:
        repeated = typed("w", array("f4", 2), f"y.{name}.w")
        return helper.make_graph([], name, [], [], [repeated, *more])

    then = branch("then_branch", typed("inner", array("f4", 3)))
    constant = onnx.numpy_helper.from_array(array("i8", 2))
    nodes = [
        helper.make_node("If", ["x"], ["y"], then_branch=then, else_branch=branch("else_branch")),
        helper.make_node("Constant", [], ["shape"], value=constant),
    ]
    initializers = [
        typed("negative", -array("i1", 2, 3)),
        typed("c64", array("c8", 2)),
        typed("c128", array("c16", 2)),
        typed("e4m3", array(ml_dtypes.float8_e4m3fn, 3)),
        typed("e5m2fnuz", array(ml_dtypes.float8_e5m2fnuz, 3)),
        helper.make_tensor("int4", onnx.TensorProto.INT4, [2], [1, -1]),
        helper.make_tensor("words", onnx.TensorProto.STRING, [1], [b"a"]),
    ]
    values = onnx.numpy_helper.from_array(array("f4", 2), "sparse")
    sparse = helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.arange(2)), [5])
    graph = helper.make_graph(nodes, "main", [], [], initializers, sparse_initializer=[sparse])
    model = helper.make_model(graph)
    helper.set_model_props(model, {"author": "nobody"})
    onnx.save(model, FOLDER / "onnx-subgraphs.onnx")
    expect(
        "onnx-subgraphs.onnx",
        tensors,
        written_by=f"onnx {onnx.__version__} save",
        format="onnx",
        metadata={"author": "nobody"},
        objects={
            "int4": "tensor of int4",
            "words": "tensor of strings",
            "sparse": "sparse tensor",
            "shape": "tensor in a `Constant` node, and no initialiser",
        },
    )


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for libver in ["earliest", "latest"]:
        hdf5_objects(libver)
        hdf5_chunks(libver)
    flax_files()
    onnx_file()


if __name__ == "__main__":
    main()
