use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use paramtree::ndarray::arr1;
use paramtree::{AnyTensor, DType, DeviceResident, Element, StateDict};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The path of a conformance file.
pub fn data(name: &str) -> String {
    format!("{}/tests/data/checkpoints/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn vector<T: Element>(values: &[T]) -> AnyTensor {
    arr1(values).into()
}

pub fn zeros(shape: &[usize]) -> AnyTensor {
    AnyTensor::zeros(DType::F32, shape).unwrap()
}

/// An embedding of 4 KiB, twelve layers of 1 KiB and 256 B, and a head that is tied.
pub fn transformer() -> StateDict {
    let mut dict = StateDict::from_iter([("wte.weight", zeros(&[64, 16]))]);
    for layer in 0..12 {
        dict.insert(format!("h.{layer}.fc.weight"), zeros(&[16, 16]));
        dict.insert(format!("h.{layer}.fc.bias"), zeros(&[64]));
    }
    dict.tie("lm_head.weight", "wte.weight").unwrap();
    dict
}

/// A folder to run the command in.
pub struct Desk(TempDir);

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Desk {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn files(&self) -> Vec<String> {
        let entries = self.0.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn save(&self, name: &str, dict: &StateDict) {
        dict.save(self.path(name)).unwrap();
    }

    /// A pickle of the byte `net.w`, and of the sparse tensor `net.z`, which holds `fill`.
    pub fn with_unreadable(&self, name: &str, fill: u8) {
        let front = b"\x80\x03}(U\x05net.wcnumpy._core.numeric\n_frombuffer\n\
            (C\x01\x07cnumpy\ndtype\nU\x02u1\x85RK\x03U\x01|\x86bK\x01\x85U\x01CtR\
            U\x05net.zctorch._utils\n_rebuild_sparse_tensor\nK";
        std::fs::write(self.path(name), [&front[..], &[fill], b"\x85Ru."].concat()).unwrap();
    }

    /// A safetensors file of one tensor of zeros, which takes no room on the disk.
    pub fn sparse(&self, name: &str, bytes: u64) {
        let tensor = json!({"dtype": "F32", "shape": [bytes / 4], "data_offsets": [0, bytes]});
        let header = json!({"big": tensor}).to_string();
        let mut file = File::create(self.path(name)).unwrap();
        file.write_all(&(header.len() as u64).to_le_bytes()).unwrap();
        file.write_all(header.as_bytes()).unwrap();
        file.set_len(8 + header.len() as u64 + bytes).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_paramtree"));
        command.args(arguments).current_dir(&self.0);
        command.env_remove("NO_COLOR").env_remove("CLICOLOR_FORCE").env("COLUMNS", "80");
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        let output = self.command(arguments).output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Ran { status: output.status.code().unwrap(), out, err }
    }

    /// The output of a run that must succeed.
    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        let ran = self.run(arguments);
        assert_eq!(ran.status, 0, "{arguments:?}\n{}{}", ran.out, ran.err);
        ran.out
    }

    /// The message of a run that must end in trouble.
    #[track_caller]
    pub fn trouble(&self, arguments: &[&str]) -> String {
        let ran = self.run(arguments);
        assert_eq!((ran.status, &*ran.out), (2, ""), "{arguments:?}\n{}", ran.err);
        ran.err
    }

    /// The exit status and the report of a run with `--json`.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> (i32, Value) {
        let ran = self.run(&[arguments, &["--json"]].concat());
        (ran.status, serde_json::from_str(&ran.out).expect(&ran.err))
    }
}
