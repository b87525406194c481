//! What lies inside a pickle: NumPy's arrays, objects, and tensors that are computed.

use std::collections::BTreeMap;
use std::fs;

use paramtree::ErrorKind::{Format, Limit, Mismatch};
use paramtree::{AnyTensor, Checkpoint, DType, DeviceResident, Load, Source, StateDict};

use crate::build::*;
use crate::capped::capped;
use crate::conformance::{Tensor, cases_in, check};
use crate::hostile::assert_refused;
use crate::{assert_fails, data, read};

/// An object of an unknown class, from the opcodes of its state.
fn object(state: Vec<u8>) -> Vec<u8> {
    [call("m", "Box", []), state, b"b".into()].concat()
}

fn vector(data: &[u8]) -> Vec<u8> {
    array(&[data.len() as i64], bytes(data))
}

#[test]
fn tchs_names_get_their_dots_back() {
    let mut cases = cases_in("formats").into_iter();
    let (path, expected) = cases.find(|(path, _)| path.ends_with("tch-var-store.ot")).unwrap();
    check(Checkpoint::open(path), &expected, "");
}

#[test]
fn short_arrays_still_fill_persistent_fields_and_need_no_leaf() {
    #[derive(Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
    struct Stats {
        mean: Vec<u8>,
        count: u32,
    }

    #[derive(Default, DeviceResident)]
    struct Run {
        #[resident(persistent)]
        weights: Vec<u8>,
        #[resident(persistent)]
        stats: Stats,
        #[resident(persistent)]
        history: Vec<Vec<u8>>,
    }

    let stats = dict([(string("mean"), vector(&[3])), (string("count"), int(4))]);
    let content = [
        ("weights", vector(&[1, 2])),
        ("stats", stats),
        ("history", tuple([vector(&[5]), vector(&[])])),
        ("spare", vector(&[0; 4096])),
        ("long", vector(&[0; 4097])),
    ];
    let file = torch(&dict(content.map(|(key, value)| (string(key), value))));
    let (checkpoint, mut run) = (Checkpoint::from_bytes(file).unwrap(), Run::default());
    assert_fails(run.load(&checkpoint), Mismatch, "`long`");
    assert_eq!(run.load(Load::new(&checkpoint).ignore("long")).unwrap().unused(), ["spare"]);
    assert_eq!((&run.weights, &run.history), (&vec![1, 2], &vec![vec![5], vec![]]));
    assert_eq!(run.stats, Stats { mean: vec![3], count: 4 });

    assert_eq!(checkpoint.read("weights").unwrap().to_bytes().unwrap(), [1, 2]);
    assert_eq!(checkpoint.value("weights").unwrap(), Some(run.weights));
    assert_eq!(checkpoint.value("weights.1").unwrap(), Some(2));
    assert_eq!(checkpoint.value("stats").unwrap(), Some(run.stats));
    assert_eq!(checkpoint.value("history").unwrap(), Some(run.history));
    assert_eq!(checkpoint.value::<Vec<u8>>("long").unwrap(), None);
}

#[test]
fn arrays_are_found_in_compressed_pickles_and_in_shards() {
    let folder = tempfile::tempdir().unwrap();
    for (name, byte) in [("a", 1), ("b", 2)] {
        let program = pickle(&dict([(string(name), vector(&[byte; 3]))]));
        fs::write(folder.path().join(name), zip(&[deflated("x/data.pkl", &program)])).unwrap();
    }
    let index = folder.path().join("pytorch_model.bin.index.json");
    fs::write(index, r#"{"weight_map": {"a": "a", "b": "b"}}"#).unwrap();
    let dict = StateDict::read(&folder).unwrap();
    assert_eq!(["a", "b"].map(|key| dict[key].to_bytes().unwrap()), [[1; 3], [2; 3]]);

    let member = |name, byte| deflated(name, &npy("|O", "", &pickle(&tuple([vector(&[byte])]))));
    let dict = read(zip(&[member("a.npy", 1), member("b.npy", 2)])).unwrap();
    assert_eq!(["a.0", "b.0"].map(|key| dict[key].to_bytes().unwrap()), [[1], [2]]);
}

#[test]
fn computed_tensors_read_the_same_in_chunks_and_by_slice() {
    let checkpoint = Checkpoint::open(data("unusual/pt-computed-legacy.pt")).unwrap();
    for (key, whole) in &StateDict::read(&checkpoint).unwrap() {
        let bytes = whole.to_bytes().unwrap();
        let chunks = checkpoint.chunks(key, whole.dtype(), 7).unwrap();
        let chunks: Vec<_> = chunks.flat_map(|chunk| chunk.unwrap().to_bytes().unwrap()).collect();
        assert_eq!(chunks, bytes, "{key}");
        let rest = checkpoint.read(Source::key(key).slice(0, 1..)).unwrap();
        assert_eq!(rest.to_bytes().unwrap(), bytes[bytes.len() / whole.shape()[0]..], "{key}");
    }
}

#[test]
fn the_rarer_dtypes_are_written_where_the_format_has_them() {
    use DType::{C64, C128, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0};
    let folder = tempfile::tempdir().unwrap();
    let all = [C64, C128, F8E8M0, F8E4M3Fnuz, F8E5M2Fnuz];
    for (name, dtypes) in [("m.pt", &all[..]), ("m.npz", &all[..2])] {
        let tensor = |&dtype: &DType| {
            let bytes = Vec::from_iter(0..6 * dtype.size() as u8);
            (dtype.to_string(), AnyTensor::from_bytes(dtype, &[2, 3], &bytes).unwrap())
        };
        let (dict, path) =
            (StateDict::from_iter(dtypes.iter().map(tensor)), folder.path().join(name));
        dict.save(&path).unwrap();
        let hashes = |dict: &StateDict| {
            BTreeMap::from_iter(dict.iter().map(|(key, it)| (key.to_owned(), Tensor::of(it))))
        };
        assert_eq!(hashes(&StateDict::read(&path).unwrap()), hashes(&dict));
    }
}

#[test]
fn each_faulty_pickle_names_its_cause() {
    let named = |value| pickle(&dict([(string("w"), value)]));
    let storage = call("torch.storage", "_load_from_bytes", [bytes(b"\x80\x02N")]);
    let joblib = [&b"\x80\x04"[..], &call("joblib.numpy_pickle", "NumpyArrayWrapper", []), b"\xff"];
    for (file, part) in [
        (named(array(&[3], bytes(&[1, 2]))), "does not fit its shape"),
        (named(array(&[1 << 62, 1 << 62], bytes(&[]))), "does not fit its shape"),
        (named(storage), "a storage inside the pickle: it is truncated"),
        (named(tensor("0", 0, &[], &[])), "`w`: the file lacks the tensor's storage"),
        (named(vector(&[1])).repeat(2), "`<appended>`"),
        (joblib.concat(), "joblib"),
    ] {
        assert_fails(read(file), Format, part);
    }
}

#[test]
fn hostile_arrays_cannot_copy_shared_data_without_bound() {
    capped(|| {
        let text = call("_codecs", "encode", [string(&"é".repeat(1 << 16)), string("latin1")]);
        // A vector of bytes is 32 times as large as a list of values.
        let short = [vector(&[0; 4096]), b"2".repeat(100_000)].concat();
        assert_refused(pickle(&tuple([short])), Limit, "unfolds", 64);

        let arrays = tuple(vec![array(&[1 << 16], b"h\0".into()); 3000]);
        let file = pickle(&[&bytes(&[7; 1 << 16]), &b"q\0"[..], &arrays].concat());
        assert_eq!(
            StateDict::scan(Checkpoint::from_bytes(file.clone()).unwrap()).unwrap().len(),
            3000
        );
        let compressed = zip(&[deflated("a/data.pkl", &file)]);
        assert_fails(Checkpoint::from_bytes(compressed), Limit, "unfolds");
        let spelled = pickle(&[&text, &b"q\0"[..], &arrays].concat());
        assert_fails(Checkpoint::from_bytes(spelled), Limit, "unfolds");
    });
}

#[test]
fn hostile_storages_cannot_parse_shared_data_without_bound() {
    capped(|| {
        let id = [string("storage"), b"ctorch\nByteStorage\n".into(), string("0"), int(0), int(0)];
        let content = [string(&"x".repeat(1 << 19)), tuple(id), b"Q".into()].concat();
        let file = bytes(&legacy(&content, &["0"], &[0; 8]));
        let calls = tuple(vec![call("torch.storage", "_load_from_bytes", [b"h\0".into()]); 2000]);
        // The padding keeps the inner file's magic number from passing for the outer one's.
        assert_refused(
            pickle(&[&[b'N'; 32][..], &file, b"q\0", &calls].concat()),
            Limit,
            "unfolds",
            64,
        );
    });
}

#[test]
fn hostile_objects_that_all_refer_to_each_other_still_open() {
    capped(|| {
        let get = |n: u8| vec![b'h', n];
        let made = (0..30).flat_map(|n| [call("m", "Box", []), vec![b'q', n]].concat());
        let linked = (0..30).flat_map(|n| {
            let others = (0..30).map(|other| (string(&format!("o{other}")), get(other)));
            let own = (string("w"), vector(&[n]));
            [get(n), dict([own].into_iter().chain(others)), b"b".into()].concat()
        });
        let dict = read(pickle(&Vec::from_iter(made.chain(linked)))).unwrap();
        assert_eq!(dict["w"].to_bytes().unwrap(), [29]);
        assert_eq!(dict.len() - dict.ties().count(), 30);
    });
}

#[test]
fn hostile_chains_of_objects_are_named_where_they_get_too_deep() {
    capped(|| {
        let (opening, closing) = ([call("m", "Box", []), b"}".into(), string("a")].concat(), b"sb");
        let chain = [opening.repeat(50_000), vector(&[1]), closing.repeat(50_000)].concat();
        let checkpoint =
            Checkpoint::from_bytes(pickle(&object(dict([(string("a"), chain)])))).unwrap();
        let unreadable: Vec<_> = checkpoint.unreadable().collect();
        assert_eq!(unreadable, [(&*["a"; 51].join("."), "numpy.ndarray inside m.Box")]);
    });
}

#[test]
fn a_list_of_short_arrays_is_not_cut_short_by_another_item() {
    #[derive(Default, DeviceResident)]
    struct Run {
        #[resident(persistent)]
        history: Vec<Vec<u8>>,
    }

    let history = tuple([vector(&[1]), vector(&[2]), call("pathlib", "Path", [])]);
    let file = Checkpoint::from_bytes(torch(&dict([(string("history"), history)]))).unwrap();
    assert_fails(Run::default().load(file), Mismatch, "`history`");
}

#[test]
fn a_bias_beside_numpys_matrices_is_a_weight_and_a_setting_is_not_narrowed() {
    let floats = |shape: &[i64]| {
        let mut opcodes = array(shape, bytes(&[0x3f; 8]));
        let code = opcodes.windows(2).position(|it| it == b"u1").unwrap();
        opcodes[code..][..2].copy_from_slice(b"f4");
        opcodes
    };
    let file = |other| {
        Checkpoint::from_bytes(pickle(&dict([(string("b"), floats(&[2])), (string("w"), other)])))
    };
    let weights = Load::new(file(floats(&[1, 2])).unwrap()).ignore("w");
    assert_fails(paramtree::StateDict::new().load(weights), Mismatch, "`b`");

    let folder = tempfile::tempdir().unwrap();
    let narrowed = paramtree::Save::new(&folder).dtype(paramtree::DType::F16);
    paramtree::convert(file(int(1)).unwrap(), narrowed).unwrap();
    assert_eq!(
        Checkpoint::open(&folder).unwrap().read("b").unwrap().to_bytes().unwrap(),
        [0x3f; 8]
    );
}

#[test]
fn an_object_under_too_many_keys_still_has_its_shortest() {
    let first =
        [object(dict([(string("w"), tensor("0", 0, &[1], &[1]))])), b"q\x01".into()].concat();
    let hooks = tuple([first].into_iter().chain(vec![b"h\x01".to_vec(); 15]));
    let file = torch(&dict([(string("hooks"), hooks), (string("ema"), b"h\x01".into())]));
    assert!(Checkpoint::from_bytes(file).unwrap().read("ema.w").is_ok());
}
