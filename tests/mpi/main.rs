//! Groups. Each test starts itself again under `mpirun`.
#![allow(unsafe_code)]

#[path = "../support/gpu.rs"]
mod gpu;

mod checkpoints;
mod collectives;
mod counts;
mod gpus;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use paramtree::distributed::Group;
use paramtree::ndarray::{Array1, Array2, Ix1, Ix2};
use paramtree::{DeviceResident, ErrorKind, Param, Result, Tensor};

use crate::gpu::Outcome;

const FOLDER: &str = "PARAMTREE_TEST_FOLDER";

/// The command that runs this test on `count` ranks.
fn launch(count: usize, folder: &Path) -> Command {
    let mut command = Command::new("timeout");
    command.args(["200", "mpirun", "-n", &count.to_string()]).arg(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env(FOLDER, folder).stdin(Stdio::null());
    command
}

/// The group and the shared folder, if this process is a rank.
fn as_rank() -> Option<(Group, PathBuf)> {
    env::var_os(FOLDER).map(|folder| (Group::world().unwrap(), folder.into()))
}

/// What the ranks print.
#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && out.contains("1 passed"), "{}\n{out}{err}", output.status);
    out.into()
}

/// Runs `body` on each of these numbers of ranks.
fn on_ranks(counts: &[usize], body: impl FnOnce(&Group, &Path) -> Outcome) {
    match as_rank() {
        Some((group, folder)) => body(&group, &folder).unwrap(),
        None => counts
            .iter()
            .for_each(|&n| _ = succeed(&mut launch(n, tempfile::tempdir().unwrap().path()))),
    }
}

#[derive(DeviceResident, Clone, Debug, Default, PartialEq)]
#[resident(tie("head.weight", "embed"))]
struct Net {
    embed: Param<f32, Ix2>,
    biases: Vec<Param<f32, Ix1>>,
    counts: Tensor<i64, Ix1>,
    #[resident(persistent)]
    step: u32,
}

/// One tensor of over a MiB, small ones, and an empty one.
fn net(step: u32) -> Net {
    let embed = Array2::from_shape_fn((1001, 300), |(row, column)| {
        (row * 300 + column) as f32 + step as f32
    });
    let biases = [7, 0, 300].map(|len| Array1::from_elem(len, step as f32).into()).into();
    Net { embed: embed.into(), biases, counts: Array1::from_elem(3, step.into()).into(), step }
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error = outcome.map(drop).unwrap_err();
    assert!(
        error.kind() == kind && parts.iter().all(|it| error.to_string().contains(it)),
        "{:?}: {error}",
        error.kind()
    );
}
