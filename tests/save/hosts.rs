//! Saves from several hosts or users into one folder. A child process plays each.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader};
use std::ops::ControlFlow::Continue;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{env, thread};

use paramtree::{DeviceResident, ErrorKind, Save};
use tempfile::tempdir;

use crate::common::*;
use crate::processes::{READY, as_child, assert_passes, kill, spawn, wait_until_ready};

const OTHER_HOST: &str = "export PARAMTREE_TEST_HOST=elsewhere";
const NO_LOCKS: &str = "export PARAMTREE_TEST_GRANT_EVERY_LOCK=1";

/// Takes the place of the C library's, in this test binary.
#[unsafe(no_mangle)]
extern "C" fn flock(file: c_int, operation: c_int) -> c_int {
    if env::var_os("PARAMTREE_TEST_GRANT_EVERY_LOCK").is_some() {
        return 0;
    }
    // SAFETY: the call takes no memory.
    unsafe { libc::syscall(libc::SYS_flock, file, operation) as c_int }
}

/// Takes the place of the C library's, in this test binary.
#[unsafe(no_mangle)]
unsafe extern "C" fn gethostname(name: *mut c_char, len: usize) -> c_int {
    let host = env::var("PARAMTREE_TEST_HOST").unwrap_or_else(|_| "here".into()) + "\0";
    // SAFETY: the caller gives room for `len` bytes.
    unsafe { name.copy_from(host.as_ptr().cast(), host.len().min(len)) };
    0
}

/// Saves step `step`, but commits only once there is a file `go` beside the folder.
fn save_on_signal(folder: &Path, save: Save, step: u32) -> paramtree::Result<()> {
    let go = folder.with_file_name("go");
    Model::at(step).save(save.sync(false).progress(move |progress| {
        if progress.done() == progress.total() {
            println!("{READY}");
            while !go.exists() {
                thread::sleep(Duration::from_micros(200));
            }
        }
        Continue(())
    }))
}

#[test]
fn a_save_whose_lock_cannot_be_seen_keeps_its_files() -> Outcome {
    if let Some((folder, files)) = as_child() {
        return Ok(save_on_signal(&folder, in_files(&folder, files as usize), 2)?);
    }
    for files in [1, 3] {
        let root = tempdir()?;
        let folder = root.path().join("run");
        fs::create_dir(&folder)?;
        let mut child = spawn(NO_LOCKS, &folder, files)?;
        wait_until_ready(&mut child);
        Model::at(1).save(folder.join("other.pt"))?;
        File::create(root.path().join("go"))?;
        assert_passes(child);
        assert_eq!(step_at(folder.join("model.safetensors")), 2);
    }
    Ok(())
}

#[test]
fn another_hosts_files_go_only_when_all_have_lain_for_a_day() -> Outcome {
    if let Some((folder, _)) = as_child() {
        return Ok(save_on_signal(&folder, in_files(&folder, 3), 2)?);
    }
    let root = tempdir()?;
    let folder = root.path().join("run");
    fs::create_dir(&folder)?;
    let mut child = spawn(OTHER_HOST, &folder, 0)?;
    wait_until_ready(&mut child);
    // Where locks are local, a live save on another host looks just like this dead one.
    kill(child)?;
    // Version 0.1.0 put no host in the name.
    File::create(folder.join(".paramtree-00112233aabbccdd-head.tmp"))?;

    let mut drafts = listing(&folder);
    drafts.sort_by_key(String::len);
    let (unnamed, theirs) = drafts.split_first().unwrap();
    let left_after_ageing = |names: &[String], hours: u64| -> io::Result<usize> {
        let then = SystemTime::now() - Duration::from_secs(hours * 3600);
        names.iter().try_for_each(|name| File::open(folder.join(name))?.set_modified(then))?;
        Model::at(1).save(folder.join("other.pt")).unwrap();
        Ok(listing(&folder).len() - 1)
    };
    assert_eq!(left_after_ageing(&drafts, 23)?, 5);
    assert_eq!(left_after_ageing(&theirs[1..], 25)?, 5);
    assert_eq!(left_after_ageing(theirs, 25)?, 1);
    assert_eq!(left_after_ageing(std::slice::from_ref(unnamed), 25)?, 0);
    Ok(())
}

#[test]
fn of_racing_processes_that_may_not_overwrite_exactly_one_succeeds() -> Outcome {
    // A child's number is its step, whose digits give its files and whether it is atomic.
    if let Some((folder, step)) = as_child() {
        let save = in_files(&folder, step as usize % 10).atomic(step < 100).overwrite(false);
        let go = folder.with_file_name("go");
        let outcome = Model::at(step).save(save.sync(false).progress(move |progress| {
            if progress.done() == 0 {
                println!("{READY}");
                while !go.exists() {
                    thread::yield_now();
                }
            }
            Continue(())
        }));
        match outcome {
            Ok(()) => println!("\nwon {step}"),
            Err(error) => {
                let cause = error.downcast_ref().map(io::Error::kind);
                assert_eq!(cause, Some(io::ErrorKind::AlreadyExists), "{error}");
            }
        }
        return Ok(());
    }

    let races = [[11, 21, 31, 41], [13, 23, 33, 43], [11, 22, 33, 41], [111, 122, 133, 141]];
    for (setup, steps) in ["", NO_LOCKS].into_iter().flat_map(|it| races.map(|race| (it, race))) {
        let root = tempdir()?;
        let folder = root.path().join("run");
        fs::create_dir(&folder)?;
        let mut children = steps.map(|step| spawn(setup, &folder, step).unwrap());
        children.iter_mut().for_each(wait_until_ready);
        File::create(root.path().join("go"))?;

        let mut winners = Vec::new();
        for mut child in children {
            let lines = BufReader::new(child.stdout.take().unwrap()).lines();
            winners
                .extend(lines.filter_map(|it| it.ok()?.strip_prefix("won ")?.parse::<u32>().ok()));
            assert!(child.wait()?.success());
        }
        assert_eq!(winners, [step_at(&folder)], "{setup}");
        let files = winners[0] as usize % 10;
        assert_eq!(listing(&folder).len(), files + usize::from(files > 1));
    }
    Ok(())
}

#[test]
fn a_checkpoint_that_only_its_owner_may_write_is_not_replaced() -> Outcome {
    const NOBODY: libc::uid_t = 65534;
    if let Some((folder, _)) = as_child() {
        // SAFETY: the call takes no memory.
        assert_eq!(unsafe { libc::seteuid(NOBODY) }, 0);
        Model::at(2).save(folder.join("other.pt"))?;
        assert_fails(Model::at(2).save(&folder), ErrorKind::Io, "read-only");
        return Ok(());
    }
    let folder = tempdir()?;
    let probe = folder.path().join("probe");
    File::create(&probe)?;
    if std::os::unix::fs::MetadataExt::uid(&probe.metadata()?) != 0
        || std::os::unix::fs::chown(&probe, Some(NOBODY), None).is_err()
    {
        crate::gpu::skip("the right to act as another user");
        return Ok(());
    }
    fs::set_permissions(&folder, Permissions::from_mode(0o777))?;
    Model::at(1).save(&folder)?;
    fs::set_permissions(folder.path().join(NAMES[0]), Permissions::from_mode(0o644))?;
    assert_passes(spawn("", folder.path(), 0)?);
    assert_eq!(step_at(&folder), 1);
    Ok(())
}
