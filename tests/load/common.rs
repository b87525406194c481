//! Small models and files.

use std::fmt::Debug;
use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::DeflateEncoder;
use paramtree::ndarray::{ArrayD, Ix1, Ix2};
use paramtree::{DeviceResident, Error, ErrorKind, Param, Result, StateDict, Tensor};
use tempfile::TempDir;

pub const FORMATS: [&str; 3] = ["safetensors", "pt", "npz"];

#[derive(DeviceResident, Default, Clone)]
pub struct Linear {
    pub weight: Param<f32, Ix2>,
    pub bias: Param<f32, Ix1>,
}

impl Linear {
    pub fn lazy(outputs: usize, inputs: usize) -> Self {
        Self { weight: Param::lazy((outputs, inputs)), bias: Param::lazy(outputs) }
    }
}

/// `start`, `start + 1` and so on.
pub fn counting(start: usize, shape: &[usize]) -> ArrayD<f32> {
    let elements = (start..start + shape.iter().product::<usize>()).map(|n| n as f32);
    ArrayD::from_shape_vec(shape, elements.collect()).unwrap()
}

/// The tensor under the `n`th key counts from `1000 * n`.
pub fn dict<K: AsRef<str>>(keys: impl IntoIterator<Item = (K, &'static [usize])>) -> StateDict {
    let tensor = |n: usize, shape| Tensor::from(counting(1000 * n, shape));
    keys.into_iter()
        .zip(0..)
        .map(|((k, shape), n)| (k.as_ref().to_owned(), tensor(n, shape)))
        .collect()
}

/// The state of a `Linear::lazy(2, 3)` under each prefix.
pub fn linears<P: AsRef<str>>(prefixes: impl IntoIterator<Item = P>) -> StateDict {
    dict(prefixes.into_iter().flat_map(|prefix| {
        let key = |name| format!("{}{name}", prefix.as_ref());
        [(key("weight"), &[2, 3][..]), (key("bias"), &[2])]
    }))
}

/// Every key with its dtype, shape and bytes, sorted.
pub fn contents(tree: &impl DeviceResident) -> Vec<(String, String, Vec<u8>)> {
    let describe = |(key, tensor): (String, paramtree::AnyTensor)| {
        (key, format!("{} {:?}", tensor.dtype(), tensor.shape()), tensor.to_bytes().unwrap())
    };
    let mut all: Vec<_> = tree.state_dict().unwrap().into_iter().map(describe).collect();
    all.sort();
    all
}

/// A file that is removed with this.
pub struct File {
    path: PathBuf,
    _folder: TempDir,
}

impl File {
    pub fn new(extension: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { path: folder.path().join(format!("model.{extension}")), _folder: folder }
    }

    pub fn of(tree: &impl DeviceResident, extension: &str) -> Self {
        let file = Self::new(extension);
        tree.save(paramtree::Save::new(&file).sync(false)).unwrap();
        file
    }

    /// A pickle with the byte `a` and the sparse tensor `m.z`, under a name that can be saved to.
    pub fn with_unreadable_tensor() -> Self {
        let pickle = b"\x80\x03}(U\x01acnumpy._core.numeric\n_frombuffer\n\
            (C\x01\0cnumpy\ndtype\nU\x02u1\x85RK\x03U\x01|\x86b)U\x01CtR\
            U\x03m.zctorch._utils\n_rebuild_sparse_tensor\n)Ru.";
        let file = Self::new("safetensors");
        std::fs::write(&file, pickle).unwrap();
        file
    }

    pub fn set_len(&self, len: u64) {
        std::fs::File::options().write(true).open(self).unwrap().set_len(len).unwrap();
    }

    /// A safetensors file of zeros that takes no room on the disk, nor memory to make.
    pub fn sparse(tensors: usize, rows: usize, columns: usize) -> Self {
        let len = rows * columns * 4;
        let entry = |n: usize| {
            let range = [n * len, (n + 1) * len];
            format!(
                r#""{n}":{{"dtype":"F32","shape":[{rows},{columns}],"data_offsets":{range:?}}}"#
            )
        };
        let header = format!("{{{}}}", (0..tensors).map(entry).collect::<Vec<_>>().join(","));
        let file = Self::new("safetensors");
        let front = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        std::fs::write(&file, &front).unwrap();
        file.set_len((front.len() + tensors * len) as u64);
        file
    }
}

impl AsRef<Path> for File {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

/// A file that Python wrote.
pub fn published(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/checkpoints").join(name)
}

/// The message of the error that `result` must be.
#[track_caller]
pub fn failure<T: Debug>(kind: ErrorKind, result: Result<T, Error>) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error.to_string()
}

#[track_caller]
pub fn assert_says(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "no {part:?} in:\n{message}");
    }
}

/// An `.npy` file whose data is `bytes`.
pub fn npy(descr: &str, fortran: bool, shape: &[usize], bytes: &[u8]) -> Vec<u8> {
    let shape: String = shape.iter().map(|axis| format!("{axis},")).collect();
    let order = if fortran { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape})}}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), bytes]
        .concat()
}

/// A deflated `.npz` with the one member `w`. The archive's checksum is off by `crc_error`.
pub fn deflated_npz(npy: &[u8], crc_error: u32) -> Vec<u8> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(npy).unwrap();
    let data = encoder.finish().unwrap();
    let words = |words: &[u32]| words.iter().flat_map(|w| w.to_le_bytes()).collect::<Vec<_>>();

    let (crc, name) = (crc32fast::hash(npy) ^ crc_error, b"w.npy");
    let sizes = words(&[0, crc, data.len() as u32, npy.len() as u32, name.len() as u32]);
    let fields = [b"\x14\0\0\0\x08\0", &sizes[..]].concat();
    let member = [b"PK\x03\x04", &fields[..], name, &data].concat();
    let directory = [b"PK\x01\x02\x14\0", &fields[..], &[0; 14], name].concat();
    let end = words(&[0, 0x0001_0001, directory.len() as u32, member.len() as u32]);
    [&member[..], &directory, b"PK\x05\x06", &end, &[0, 0]].concat()
}

/// A counter of the kernel's, such as `("status", "VmHWM")`.
#[cfg(target_os = "linux")]
pub fn kernel_count(file: &str, name: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/thread-self/{file}")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
