//! Saves to one checkpoint that overlap, within one process.

use std::io;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use paramtree::{DeviceResident, ErrorKind, Result, Save, convert};
use tempfile::tempdir;

use crate::common::*;

/// Starts `first`, and holds it until `later` has ended or has had ample time to.
fn overlap(first: Save, later: impl FnOnce() -> Result<()> + Send) -> Result<[Result<()>; 2]> {
    let (ended, wait_for_end) = mpsc::channel::<()>();
    let first = Model::at(1).save_in_background(first.progress(move |progress| {
        if progress.done() == 0 {
            let _ = wait_for_end.recv_timeout(Duration::from_millis(100));
        }
        Continue(())
    }))?;
    let later = later();
    drop(ended);
    Ok([first.wait(), later])
}

#[test]
fn the_save_that_started_last_wins() -> Outcome {
    for (first, later) in [(1, 1), (1, 3), (3, 1), (3, 3)] {
        for atomic in [true, false] {
            let folder = tempdir()?;
            let save = |files| in_files(&folder, files).sync(false);
            let outcomes = overlap(save(first), || Model::at(2).save(save(later).atomic(atomic)))?;
            outcomes.into_iter().collect::<Result<()>>()?;
            assert_eq!(step_at(&folder), 2);
            assert_eq!(listing(&folder).len(), later + usize::from(later > 1));
        }
    }
    Ok(())
}

#[test]
fn a_conversion_takes_its_place_among_the_saves() -> Outcome {
    let folder = tempdir()?;
    let [from, to] = ["from.pt", "to.pt"].map(|name| folder.path().join(name));
    Model::at(2).save(&from)?;
    overlap(Save::new(&to), || convert(&from, &to))?.into_iter().collect::<Result<()>>()?;
    assert_eq!(step_at(&to), 2);
    Ok(())
}

#[cfg(unix)]
#[test]
fn every_spelling_of_a_path_joins_one_queue() -> Outcome {
    for spelling in [
        "real/run",
        "real/run/model.safetensors",
        "real/run/model.safetensors.index.json",
        "link/run/",
        "real/./other/../run//model.safetensors",
        "real/other/../../link/run/",
    ] {
        // The folder `run` does not exist when the second save starts.
        let root = tempdir()?;
        std::fs::create_dir(root.path().join("real"))?;
        std::os::unix::fs::symlink("real", root.path().join("link"))?;
        let run = root.path().join("real/run");
        let later = || Model::at(2).save(Save::new(root.path().join(spelling)).sync(false));
        overlap(in_files(&run, 3).sync(false), later)?.into_iter().collect::<Result<()>>()?;
        assert_eq!(step_at(&run), 2, "{spelling}");
    }
    Ok(())
}

#[test]
fn the_last_of_many_background_saves_wins() -> Outcome {
    let folder = tempdir()?;
    // The earlier a save starts, the more it has to write.
    let start = |step: u32| {
        Model::with_width(step, 1 << (18 - step)).save_in_background(Save::new(&folder).sync(false))
    };
    let saves = (0..16).map(start).collect::<Result<Vec<_>>>()?;
    saves.into_iter().rev().try_for_each(|save| save.wait())?;
    assert_eq!((step_at(&folder), listing(&folder).len()), (15, 1));
    Ok(())
}

#[test]
fn a_save_that_fails_or_panics_holds_up_no_other() -> Outcome {
    let folder = tempdir()?;
    let save = Save::new(&folder).overwrite(false);
    let cancelled = Model::at(1).save_in_background(save.clone().progress(|_| Break(())))?;
    let _panics =
        Model::at(2).save_in_background(save.clone().progress(|_| panic!("on purpose")))?;
    Model::at(3).save(save)?;
    assert!(cancelled.wait().is_err());
    assert_eq!(step_at(&folder), 3);
    Ok(())
}

#[test]
fn a_save_does_not_wait_for_one_to_another_path() -> Outcome {
    let (folder, other) = (tempdir()?, tempdir()?);
    let (save, hold) = crate::background::held(&folder.path().join("a.pt"));
    let saving = Model::at(1).save_in_background(save)?;
    Model::at(2).save(folder.path().join("b.pt"))?;
    Model::at(3).save(other.path().join("a.pt"))?;
    assert_eq!(listing(&folder), ["b.pt"]);
    drop(hold);
    Ok(saving.wait()?)
}

#[test]
fn a_callback_that_saves_to_its_own_path_gets_an_error_and_no_deadlock() -> Outcome {
    let folder = tempdir()?;
    let path = folder.path().to_owned();
    Model::at(1).save(Save::new(&folder).progress(move |_| {
        assert_fails(Model::at(2).save(&path), ErrorKind::InvalidInput, "callback");
        let saving = Model::at(2).save_in_background(&path).unwrap();
        assert_fails(saving.wait(), ErrorKind::InvalidInput, "callback");
        Continue(())
    }))?;
    assert_eq!(step_at(&folder), 1);
    Ok(())
}

#[test]
fn of_racing_threads_that_may_not_overwrite_exactly_one_succeeds() -> Outcome {
    for atomic in [true, false] {
        for layouts in [[1; 4], [3; 4], [1, 2, 3, 1]] {
            let (folder, all_started) = (tempdir()?, Arc::new(Barrier::new(layouts.len())));
            let save = |step: usize| {
                let all_started = all_started.clone();
                let save = in_files(&folder, layouts[step]).overwrite(false).atomic(atomic);
                Model::at(step as u32).save(save.sync(false).progress(move |progress| {
                    if progress.done() == 0 {
                        all_started.wait();
                    }
                    Continue(())
                }))
            };
            let outcomes = thread::scope(|scope| {
                [0, 1, 2, 3]
                    .map(|step| scope.spawn(move || save(step)))
                    .map(|it| it.join().unwrap())
            });

            let winner = step_at(&folder) as usize;
            for (step, outcome) in outcomes.iter().enumerate() {
                let cause = outcome.as_ref().map_err(|e| e.downcast_ref().map(io::Error::kind));
                let refused = Err(Some(io::ErrorKind::AlreadyExists));
                assert_eq!(cause, if step == winner { Ok(&()) } else { refused });
            }
            assert_eq!(listing(&folder).len(), layouts[winner] + usize::from(layouts[winner] > 1));
        }
    }
    Ok(())
}

#[test]
fn a_save_that_may_not_overwrite_spares_one_that_started_earlier() -> Outcome {
    let folder = tempdir()?;
    let later = || Model::at(2).save(Save::new(&folder).overwrite(false));
    let [first, later] = overlap(Save::new(&folder), later)?;
    first?;
    assert_fails(later, ErrorKind::Io, "exists");
    assert_eq!(step_at(&folder), 1);
    Ok(())
}
