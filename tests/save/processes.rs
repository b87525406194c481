//! Saves in processes that are killed, limited or racing. Each test is also its own child.

use std::io::{BufRead, BufReader};
use std::ops::ControlFlow::Continue;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, io, thread};

use paramtree::{Checkpoint, DeviceResident, ErrorKind, Save, StateDict, convert};
use tempfile::tempdir;

use crate::common::*;

const FOLDER: &str = "PARAMTREE_TEST_FOLDER";
const NUMBER: &str = "PARAMTREE_TEST_NUMBER";
pub const READY: &str = "the child is ready";

/// Every change from one layout to another comes up in this cycle of file counts.
const CYCLE: [usize; 6] = [1, 1, 3, 3, 2, 6];

/// Runs the current test again, after the shell commands in `setup`.
pub fn spawn(setup: &str, folder: &Path, number: u32) -> io::Result<Child> {
    Command::new("sh")
        .args(["-c", &format!("{setup}\nexec \"$@\""), "sh"])
        .arg(env::current_exe()?)
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(FOLDER, folder)
        .env(NUMBER, number.to_string())
        .stdout(Stdio::piped())
        .spawn()
}

/// In a child, what [`spawn`] was given.
pub fn as_child() -> Option<(PathBuf, u32)> {
    Some((env::var_os(FOLDER)?.into(), env::var(NUMBER).ok()?.parse().ok()?))
}

pub fn wait_until_ready(child: &mut Child) {
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains(READY)));
}

pub fn assert_passes(child: Child) {
    let output = child.wait_with_output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

pub fn kill(mut child: Child) -> io::Result<()> {
    assert!(child.try_wait()?.is_none(), "the child stopped by itself");
    child.kill()?;
    child.wait().map(drop)
}

#[test]
fn a_kill_at_a_random_moment_leaves_a_whole_checkpoint() -> Outcome {
    if let Some((folder, first)) = as_child() {
        println!("{READY}");
        for (step, files) in (first..first + 100_000).zip(CYCLE.iter().cycle().skip(first as usize))
        {
            Model::at(step).save(in_files(&folder, *files).sync(false))?;
        }
        return Ok(());
    }

    let folder = tempdir()?;
    fs::write(folder.path().join("model-00001-of-00002.safetensors"), "foreign")?;
    Model::at(0).save(&folder)?;
    let mut step = 0;
    for round in 0..150_u64 {
        let mut child = spawn("", folder.path(), step + 1)?;
        wait_until_ready(&mut child);
        thread::sleep(Duration::from_micros(round * 7919 % 6000));
        kill(child)?;
        let found = step_at(&folder);
        assert!(found >= step);
        step = found;
        if round % 3 == 2 {
            Model::at(step).save(Save::new(&folder).sync(false))?;
            assert_eq!(listing(&folder), ["model-00001-of-00002.safetensors", "model.safetensors"]);
        }
    }
    assert!(step > 0);
    Ok(())
}

#[test]
fn a_live_process_keeps_its_files_and_a_dead_one_loses_them() -> Outcome {
    if let Some((folder, files)) = as_child() {
        Model::at(2).save(in_files(folder, files as usize).progress(|progress| {
            if progress.done() == progress.total() {
                println!("{READY}");
                thread::sleep(Duration::from_secs(600));
            }
            Continue(())
        }))?;
        return Ok(());
    }

    for (files, temporary) in [(1, 1), (3, 4)] {
        let folder = tempdir()?;
        Model::at(1).save(&folder)?;
        let mut child = spawn("", folder.path(), files)?;
        wait_until_ready(&mut child);
        Model::at(1).save(folder.path().join("other.pt"))?;
        let meanwhile = listing(&folder);
        kill(child)?;
        assert_eq!(meanwhile.len(), 2 + temporary, "{meanwhile:?}");

        Model::at(1).save(folder.path().join("other.pt"))?;
        assert_eq!(listing(&folder), ["model.safetensors", "other.pt"]);
        assert_eq!(step_at(&folder), 1);
    }
    Ok(())
}

#[test]
fn processes_that_save_to_one_path_all_succeed_and_one_wins() -> Outcome {
    if let Some((folder, step)) = as_child() {
        for &files in CYCLE.iter().cycle().skip(step as usize).take(40) {
            Model::at(step).save(in_files(&folder, files).sync(false))?;
        }
        return Ok(());
    }

    for round in 0..6 {
        let (folder, steps) = (tempdir()?, [round, round + 1, round + 2]);
        let children = steps.map(|step| spawn("", folder.path(), step).unwrap());
        children.into_iter().for_each(assert_passes);
        let winner = step_at(&folder);
        assert!(steps.contains(&winner));
        let files = CYCLE[(winner as usize + 39) % CYCLE.len()];
        assert_eq!(listing(&folder).len(), files + usize::from(files > 1));
    }
    Ok(())
}

#[test]
fn a_full_disk_is_an_error_that_keeps_the_earlier_checkpoint() -> Outcome {
    if let Some((folder, _)) = as_child() {
        // The last layer alone is too large, so that some shards are written first.
        let mut huge = Model::at(2);
        huge.layers[5] = Model::with_width(2, 1 << 16).layers.remove(0);
        for name in NAMES {
            assert_fails(huge.save(folder.join(name)), ErrorKind::Io, name);
        }
        assert_fails(huge.save(in_files(&folder, 3)), ErrorKind::Io, "too large");
        // These fit when room is reserved for their data, and fail as the archive grows.
        let crumbs = Model { layers: vec![Model::with_width(2, 1).layers.remove(0); 310], step: 2 };
        let error = crumbs.save(folder.join("model.npz")).unwrap_err();
        assert_eq!(error.downcast_ref().map(io::Error::kind), Some(io::ErrorKind::FileTooLarge));
        return Ok(());
    }

    for files in [1, 3] {
        let folder = tempdir()?;
        Model::at(1).save(in_files(&folder, files))?;
        for name in &NAMES[1..] {
            Model::at(1).save(folder.path().join(name))?;
        }
        let before = listing(&folder);
        // 40 KiB, or twice that in a shell whose blocks have 1024 bytes.
        assert_passes(spawn("trap '' XFSZ; ulimit -f 80", folder.path(), 0)?);
        assert_eq!(listing(&folder), before);
        assert_eq!(NAMES.map(|name| step_at(folder.path().join(name))), [1; 3]);
    }
    Ok(())
}

#[test]
fn new_files_honour_the_umask() -> Outcome {
    if let Some((folder, files)) = as_child() {
        return Ok(Model::at(1).save(in_files(folder, files as usize))?);
    }
    for (umask, files, mode) in [("027", 1, 0o640), ("002", 2, 0o664)] {
        let folder = tempdir()?;
        assert_passes(spawn(&format!("umask {umask}"), folder.path(), files)?);
        assert_eq!(step_at(&folder), 1);
        for entry in fs::read_dir(&folder)? {
            assert_eq!(entry?.metadata()?.permissions().mode() & 0o777, mode);
        }
    }
    Ok(())
}

#[test]
fn a_set_may_have_more_shards_than_the_process_may_open_files() -> Outcome {
    let Some((folder, _)) = as_child() else {
        let folder = tempdir()?;
        assert_passes(spawn("ulimit -n 128", folder.path(), 0)?);
        return Ok(());
    };
    let model = |step| vec![Model::with_width(step, 1).layers.remove(0); 150];
    let save = Save::new(&folder).max_shard_bytes(4).sync(false);
    model(1).save(save.clone())?;
    assert_holds(&folder, &model(1));

    // Shards that are not held open must outlast their reading, and never mix with newer ones.
    assert_fails(convert(&folder, save.clone().atomic(false)), ErrorKind::InvalidInput, "atomic");
    convert(&folder, save.clone())?;
    assert_holds(&folder, &model(1));
    model(2).save(save.clone())?;
    let opened = Checkpoint::open(&folder)?;
    (3..=4).try_for_each(|step| model(step).save(save.clone()))?;
    assert_fails(StateDict::read(opened).map(drop), ErrorKind::Io, "has changed");
    Ok(())
}

#[test]
fn a_url_is_an_error_that_makes_no_folder() -> Outcome {
    let Some((folder, _)) = as_child() else {
        let folder = tempdir()?;
        assert_passes(spawn(&format!("cd \"${FOLDER}\""), folder.path(), 0)?);
        assert_eq!(listing(&folder), ["run:", "run:1"]);
        return Ok(());
    };
    if !cfg!(feature = "remote") {
        assert_fails(Model::at(1).save("s3://bucket/x"), ErrorKind::InvalidInput, "`remote`");
        assert_fails(StateDict::scan("hf://a/b").map(drop), ErrorKind::InvalidInput, "`remote`");
    }
    for url in ["s3:/bucket/x/", "file://x.pt"] {
        assert_fails(Model::at(1).save(url), ErrorKind::InvalidInput, "URL");
        assert_fails(Model::at(1).save(in_files(url, 2)), ErrorKind::InvalidInput, url);
    }
    assert_fails(Model::at(1).save(folder.join("s3://bucket/x/")), ErrorKind::InvalidInput, "URL");
    Model::at(1).save("run:1/model.pt")?;
    Ok(Model::at(1).save("./run:/model.pt")?)
}
