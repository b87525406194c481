//! Background saves that nobody waits for, each in a child process that has no logger.

use std::ops::ControlFlow::Continue;
use std::path::Path;
use std::time::Duration;
use std::{fs, io, mem, process, thread};

use paramtree::{DeviceResident, Save};
use tempfile::tempdir;

use crate::common::*;
use crate::processes::{as_child, spawn};

/// What a child that must succeed prints, to either stream.
fn output_of(folder: &Path, number: u32) -> io::Result<String> {
    let output = spawn("exec 2>&1", folder, number)?.wait_with_output()?;
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{text}");
    Ok(text)
}

/// A save that is still running when its caller has gone on to end the program.
fn slow(path: impl AsRef<Path>) -> Save {
    Save::new(path).progress(|_| {
        thread::sleep(Duration::from_millis(100));
        Continue(())
    })
}

#[test]
fn a_failure_is_printed_once_unless_wait_returned_it() -> Outcome {
    const ENDINGS: [&str; 4] = ["drop", "forget", "exit", "wait"];
    if let Some((folder, ending)) = as_child() {
        let saving = Model::at(1).save_in_background(slow(folder.join("file/\x1b[2J.pt")))?;
        match ENDINGS[ending as usize] {
            "drop" => drop(saving),
            "forget" => mem::forget(saving),
            "exit" => process::exit(0),
            _ => assert!(saving.wait().is_err()),
        }
        return Ok(());
    }
    let folder = tempdir()?;
    fs::write(folder.path().join("file"), "no folder")?;
    for (number, ending) in (0..).zip(ENDINGS) {
        let text = output_of(folder.path(), number)?;
        let reports = text.matches("paramtree: cannot save").count();
        assert_eq!(reports, usize::from(ending != "wait"), "{ending}: {text}");
        assert!(!text.contains("\x1b[2J"), "{text:?}");
    }
    Ok(())
}

#[test]
fn a_program_that_exits_finishes_its_saves_first() -> Outcome {
    if let Some((folder, _)) = as_child() {
        let _first = Model::at(1).save_in_background(slow(&folder))?;
        let _second = Model::at(2).save_in_background(&folder)?;
        process::exit(0);
    }
    let folder = tempdir()?;
    assert!(!output_of(folder.path(), 0)?.contains("cannot save"));
    assert_eq!((step_at(&folder), listing(&folder).len()), (2, 1));
    Ok(())
}

#[test]
fn a_callback_that_never_returns_does_not_keep_the_program_alive() -> Outcome {
    if let Some((folder, _)) = as_child() {
        let (save, _hold) = crate::background::held(&folder);
        let _saving = Model::at(1).save_in_background(save)?;
        process::exit(0);
    }
    let folder = tempdir()?;
    let text = output_of(folder.path(), 0)?;
    assert!(text.contains("cannot save") && text.contains("the program ended"), "{text}");
    Ok(())
}
