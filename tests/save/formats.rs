//! What each format holds, and what it refuses.

use std::collections::BTreeMap;
use std::fs;

use paramtree::half::bf16;
use paramtree::ndarray::{Array1, Ix1, arr1};
use paramtree::{
    Checkpoint, DType, DeviceResident, ErrorKind, Param, Save, Shared, StateDict, Tensor,
};
use safetensors::SafeTensors;
use tempfile::tempdir;

use crate::common::*;

#[derive(DeviceResident)]
struct Tied {
    embed: Shared<Param<f32, Ix1>>,
    head: Shared<Param<f32, Ix1>>,
}

fn tied(len: usize) -> Tied {
    let embed = Shared::new(Param::from(Array1::from_iter((0..len).map(|n| n as f32))));
    Tied { head: embed.clone(), embed }
}

#[test]
fn every_dtype_and_shape_keeps_its_bits() -> Outcome {
    let folder = tempdir()?;
    for name in NAMES {
        let shapes: [&[usize]; 5] = [&[], &[0], &[3, 0, 2], &[7], &[3, 5, 2, 1, 3]];
        let tree: Vec<_> = dtypes_for(name).map(|t| shapes.map(|s| patterned(t, s))).collect();
        let path = folder.path().join(name);
        tree.save(&path)?;
        assert_holds(&path, &tree);
    }
    Ok(())
}

#[test]
fn large_tensors_among_thousands_of_small_ones_keep_their_places() -> Outcome {
    let folder = tempdir()?;
    let len = |n: usize| if n % 1500 == 700 { (4 << 20) + n } else { n % 300 };
    let tree: Vec<_> = (0..3000).map(|n| patterned(DType::U8, &[len(n)])).collect();
    for name in NAMES {
        tree.save(Save::new(folder.path().join(name)).sync(name.ends_with("pt")))?;
        assert_holds(&folder.path().join(name), &tree);
    }
    Ok(())
}

#[test]
fn the_safetensors_crate_reads_our_files_and_finds_them_aligned() -> Outcome {
    let folder = tempdir()?;
    let path = folder.path().join("model.safetensors");
    let tree: Vec<_> = DType::ALL[..=DType::Bool as usize]
        .iter()
        .rev()
        .map(|&dtype| patterned(dtype, &[1, 3]))
        .collect();
    tree.save(&path)?;

    let bytes = fs::read(&path)?;
    let file = SafeTensors::deserialize(&bytes)?;
    assert_eq!(file.len(), tree.len());
    for (n, ours) in tree.iter().enumerate() {
        let theirs = file.tensor(&n.to_string())?;
        assert_eq!(theirs.dtype().to_string().parse::<DType>()?, ours.dtype());
        assert_eq!((theirs.shape(), theirs.data()), (ours.shape(), &ours.to_bytes()?[..]));
        let offset = theirs.data().as_ptr().addr() - bytes.as_ptr().addr();
        assert_eq!(offset % ours.dtype().size(), 0);
    }
    Ok(())
}

#[test]
fn zip_members_start_on_64_byte_boundaries() -> Outcome {
    let folder = tempdir()?;
    let tree: Vec<_> = (20..40).map(|len| patterned(DType::U8, &[len])).collect();
    for name in ["model.pt", "model.npz"] {
        tree.save(folder.path().join(name))?;
        let file = fs::read(folder.path().join(name))?;
        for tensor in &tree {
            let data = tensor.to_bytes()?;
            assert!((0..file.len()).step_by(64).any(|start| file[start..].starts_with(&data)));
        }
    }
    Ok(())
}

#[test]
fn a_tie_is_stored_once_where_the_format_has_ties() -> Outcome {
    let folder = tempdir()?;
    let model = tied(25_000);
    for (name, copies) in NAMES.into_iter().zip([1, 1, 2]) {
        let path = folder.path().join(name);
        model.save(&path)?;
        assert_eq!(fs::metadata(&path)?.len() / 100_000, copies, "{name}");
        assert_holds(&path, &model);
    }
    let expected = [("format", "pt"), ("head", "embed"), ("paramtree.version", "1")];
    let expected = BTreeMap::from(expected.map(|(name, text)| (name.into(), text.into())));
    assert_eq!(header_metadata(&folder.path().join(NAMES[0])), expected);
    Ok(())
}

#[test]
fn transient_paths_and_gradients_are_left_out() -> Outcome {
    #[derive(DeviceResident)]
    struct Cached {
        #[resident(transient)]
        view: Shared<Param<f32, Ix1>>,
        weight: Shared<Param<f32, Ix1>>,
        #[resident(transient)]
        mask: Tensor<f32, Ix1>,
        #[resident(transient)]
        inner: Model,
    }
    let mut weight = Param::from(arr1(&[1.0]));
    weight.set_grad(Tensor::from(arr1(&[2.0])))?;
    let weight = Shared::new(weight);
    let model = Cached { view: weight.clone(), weight, mask: Tensor::lazy(4), inner: Model::at(1) };

    let folder = tempdir()?;
    model.save(&folder)?;
    assert!(tensors_of(&StateDict::read(folder.path())?).keys().eq(["weight"]));
    assert_eq!(header_metadata(&folder.path().join(NAMES[0])).len(), 2);
    Ok(())
}

#[test]
fn persistent_values_come_back_exactly_with_or_without_tensors() -> Outcome {
    #[derive(DeviceResident, Default, PartialEq, Debug)]
    struct Values {
        #[resident(persistent)]
        wide: (i64, i64, u64, i128, u128),
        #[resident(persistent)]
        edges: Vec<i128>,
        #[resident(persistent)]
        nested: BTreeMap<u8, Vec<Option<Option<String>>>>,
        #[resident(persistent, rename = "best.loss")]
        best: (f32, f64),
        #[resident(persistent)]
        text: String,
        #[resident(persistent)]
        nothing: (Option<u8>, Vec<u8>, BTreeMap<String, u8>),
    }
    let values = Values {
        wide: (i64::MIN, -1, u64::MAX, i128::MIN, u128::MAX),
        edges: (0..127).flat_map(|n| [1 << n, (1 << n) - 1, -1 << n, (-1 << n) - 1]).collect(),
        nested: BTreeMap::from([(3, vec![None, Some(None), Some(Some("é".into()))])]),
        best: (f32::INFINITY, 0.1),
        text: "two\nlines, \"quoted\" 🦀\0".into(),
        ..Values::default()
    };
    let folder = tempdir()?;
    for name in NAMES {
        let path = folder.path().join(name);
        values.save(&path)?;
        let mut alone =
            Values { nothing: (Some(1), vec![1], BTreeMap::new()), ..Values::default() };
        alone.load(&path)?;
        assert_eq!(alone, values, "{name}");

        (Model::at(1), &values).save(&path)?;
        let mut beside = (Model::at(0), Values::default());
        beside.load(&path)?;
        assert_eq!(beside.1, values, "{name}");
    }
    Ok(())
}

#[test]
fn metadata_is_never_mistaken_for_an_alias_or_a_record() -> Outcome {
    let entries = [
        ("note", "plain"),
        ("empty", ""),
        ("epoch", "1"),
        ("0.head", "taken by the tie"),
        ("paramtree.version", "99"),
        ("paramtree.value.step", "["),
    ];
    let tree = (tied(2), patterned(DType::I8, &[1]));
    let folder = tempdir()?;
    for name in NAMES {
        let path = folder.path().join(name);
        tree.save(entries.iter().fold(Save::new(&path), |save, &(k, v)| save.metadata(k, v)))?;
        assert_holds(&path, &tree);
        let file = Checkpoint::open(&path)?;
        for (name, text) in entries {
            assert_eq!(file.metadata()[name], text);
        }
    }
    assert_eq!(header_metadata(&folder.path().join(NAMES[0]))["note"], "plain");
    Ok(())
}

#[test]
fn odd_keys_come_back_unchanged() -> Outcome {
    let tree =
        keyed(&["pt", "1", "kernel:0", "a b", "权重.é", "\"q\"\n", "a..b", "x.npy", "format"]);
    let folder = tempdir()?;
    for name in NAMES {
        let path = folder.path().join(name);
        tree.save(&path)?;
        assert_holds(&path, &tree);
    }
    Ok(())
}

#[test]
fn slash_names_are_chainers() -> Outcome {
    let folder = tempdir()?;
    let (path, tree) = (folder.path().join("model.npz"), keyed(&["l1.W"]));
    for (slashes, member) in [(false, b"l1.W.npy"), (true, b"l1/W.npy")] {
        tree.save(Save::new(&path).slash_names(slashes))?;
        assert!(fs::read(&path)?.windows(member.len()).any(|window| window == member));
        assert_holds(&path, &tree);
    }
    Ok(())
}

#[test]
fn what_a_format_cannot_hold_is_refused_before_anything_is_touched() -> Outcome {
    use ErrorKind::{Format, InvalidInput, Unfilled};
    let folder = tempdir()?;
    for name in NAMES {
        Model::at(1).save(folder.path().join(name))?;
    }
    let to = |name| Save::new(folder.path().join(name)).atomic(false);
    let [safetensors, pt, npz] = NAMES;

    assert_fails(keyed(&["__metadata__"]).save(to(safetensors)), InvalidInput, "__metadata__");
    let Tied { embed, head } = tied(1);
    let reserved = BTreeMap::from([("embed", embed), ("format", head)]);
    assert_fails(reserved.save(to(safetensors)), InvalidInput, "`format` is tied");
    assert_fails(keyed(&["paramtree.version"]).save(to(pt)), InvalidInput, "reserved");
    assert_fails(keyed(&[&"a.".repeat(256)]).save(to(pt)), ErrorKind::Limit, "256 parts");
    assert_fails(keyed(&["a/b"]).save(to(npz)), InvalidInput, "`a/b`");
    assert_fails(keyed(&["a\0b"]).save(to(npz)), InvalidInput, "zip");
    assert_fails(keyed(&["w"]).save(to(npz).dtype(DType::BF16)), Format, "`w`: NumPy has no bf16");
    assert_fails(keyed(&["w"]).save(to(npz).max_shard_bytes(1)), InvalidInput, "sharded");
    assert_fails(keyed(&["w"]).save(to(pt).dtype(DType::I8)), InvalidInput, "i8");
    assert_fails(keyed(&["w"]).save(to("model.onnx")), Format, "model.onnx");
    let lazy = Model { layers: vec![Tensor::lazy(3)], step: 2 };
    assert_fails(lazy.save(to(safetensors)), Unfilled, "layers.0");

    assert_eq!(listing(&folder).len(), NAMES.len());
    assert_eq!(NAMES.map(|name| step_at(folder.path().join(name))), [1; 3]);
    Ok(())
}

#[test]
fn a_cast_changes_floats_and_nothing_else() -> Outcome {
    let long = Array1::from_iter((0..2_200_000).map(|n| (n % 1000) as f32 / 7.0));
    let short = arr1(&[1.5, f64::INFINITY]);
    let (odd, same) = (patterned(DType::U8, &[3]), patterned(DType::BF16, &[5]));
    let tree = (odd.clone(), Tensor::from(short.clone()), Tensor::from(long.clone()), same.clone());
    let (short, long) = (short.mapv(bf16::from_f64), long.mapv(bf16::from_f32));
    let expected = (odd, Tensor::from(short), Tensor::from(long), same);

    let folder = tempdir()?;
    for name in ["model.safetensors", "model.pt"] {
        tree.save(Save::new(folder.path().join(name)).dtype(DType::BF16).sync(false))?;
        assert_holds(&folder.path().join(name), &expected);
    }
    Ok(())
}

#[test]
fn a_cast_that_overflows_names_the_key_and_keeps_the_earlier_file() -> Outcome {
    let folder = tempdir()?;
    Model::at(1).save(&folder)?;
    let outcome = Model::at(70_000).save(Save::new(&folder).dtype(DType::F16));
    assert_fails(outcome, ErrorKind::Mismatch, "`layers.0`");
    assert_eq!((step_at(&folder), listing(&folder).len()), (1, 1));
    Ok(())
}

#[test]
fn a_pickle_of_millions_of_values_loads_again() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.pt");
    let mut dict = paramtree::StateDict::from_iter(keyed(&["w"]));
    dict.insert_value("notes", "x".repeat(3 << 20))?;
    dict.insert_value("lists", vec![[0_u8; 0]; 1 << 21])?;
    dict.save(&path)?;
    assert_holds(&path, &dict);
    Ok(())
}

#[test]
fn a_tar_name_gets_pytorchs_format() -> Outcome {
    let folder = tempdir()?;
    Model::at(1).save(folder.path().join("best.pth.tar"))?;
    assert_eq!(Checkpoint::open(&folder)?.format(), paramtree::Format::Torch);
    Ok(())
}

#[test]
fn metadata_adds_no_key_to_a_pickle() -> Outcome {
    let folder = tempdir()?;
    let path = folder.path().join("model.pt");
    keyed(&["w"]).save(Save::new(&path).metadata("run", "first"))?;
    assert_eq!(Checkpoint::open(&path)?.metadata()["run"], "first");
    // The pickle is the first member.
    let file = fs::read(&path)?;
    let place = |text: &[u8]| file.windows(text.len()).position(|window| window == text).unwrap();
    assert!(place(b"archive/byteorder") < place(b"paramtree"));
    Ok(())
}

#[test]
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn a_member_of_4_gib_says_so_in_its_local_header() -> Outcome {
    use std::ops::ControlFlow::{Break, Continue};

    let folder = tempdir()?;
    // The zeros are never touched, and the save stops after its first write.
    let huge = [Tensor::from(paramtree::ndarray::Array1::from(vec![0_u8; 1 << 32]))];
    let (path, (sender, written)) = (folder.path().join("huge.npz"), std::sync::mpsc::channel());
    let save = Save::new(&path).atomic(false).progress(move |progress| {
        if progress.done() == 0 {
            return Continue(());
        }
        sender.send(fs::read(&path).unwrap()).unwrap();
        Break(())
    });
    assert_fails(huge.save(save), ErrorKind::Cancelled, "huge.npz");
    let file = written.recv()?;
    assert_eq!(file[30..39], *b"0.npy\x01\x00\x10\x00");
    assert!(file[64..].starts_with(b"\x93NUMPY"));
    Ok(())
}
