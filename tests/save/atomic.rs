//! Saves that stop part way, or meet one another, within one process.

use std::ops::ControlFlow::{Break, Continue};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use paramtree::{DeviceResident, ErrorKind, Save};
use tempfile::tempdir;

use crate::common::*;

const MIB: u64 = 1 << 20;

/// Six layers of 1 MiB.
fn large(step: u32) -> Model {
    Model::with_width(step, 1 << 18)
}

#[test]
fn progress_rises_from_nothing_to_all_of_the_bytes() -> Outcome {
    let folder = tempdir()?;
    for name in NAMES {
        let (sender, receiver) = mpsc::channel();
        large(1).save(Save::new(folder.path().join(name)).sync(false).progress(
            move |progress| {
                sender.send((progress.done(), progress.total())).unwrap();
                Continue(())
            },
        ))?;
        let seen: Vec<_> = receiver.try_iter().collect();
        assert!(seen.len() > 2 && seen.is_sorted_by(|a, b| a.0 < b.0), "{seen:?}");
        assert_eq!((seen[0], seen[seen.len() - 1]), ((0, 6 * MIB), (6 * MIB, 6 * MIB)));
    }
    Ok(())
}

#[test]
fn cancelling_or_panicking_at_any_report_changes_nothing() -> Outcome {
    let model = large(2);
    for (earlier, limit) in [(1, 6 * MIB), (1, 2 * MIB), (3, 6 * MIB), (3, 2 * MIB)] {
        let folder = tempdir()?;
        Model::at(1).save(in_files(&folder, earlier))?;
        let before = listing(&folder);
        for stop in [0, 1, 3 * MIB, 6 * MIB] {
            let save = Save::new(&folder).max_shard_bytes(limit).sync(false);
            let cancel = (save.clone())
                .progress(move |p| if p.done() >= stop { Break(()) } else { Continue(()) });
            assert_fails(model.save(cancel), ErrorKind::Cancelled, "cannot save");

            let panic = save.progress(move |progress| {
                assert!(progress.done() < stop, "a panic on purpose");
                Continue(())
            });
            assert!(catch_unwind(AssertUnwindSafe(|| model.save(panic))).is_err());
            assert_eq!((step_at(&folder), &listing(&folder)), (1, &before));
        }
    }
    Ok(())
}

#[test]
fn a_save_spares_the_files_of_one_that_is_still_running() -> Outcome {
    for (outer, inner) in [(1, 1), (1, 3), (3, 1), (3, 3)] {
        let folder = tempdir()?;
        let path = folder.path().join("inner.pt");
        Model::at(2).save(in_files(&folder, outer).progress(move |_| {
            Model::at(1).save(in_files(&path, inner)).unwrap();
            assert_eq!(step_at(&path), 1);
            Continue(())
        }))?;
        assert_eq!(step_at(folder.path().join(NAMES[0])), 2);
        let files = |count| count + usize::from(count > 1);
        assert_eq!(listing(&folder).len(), files(outer) + files(inner));
    }
    Ok(())
}

#[test]
fn a_commit_that_fails_takes_its_shards_back() -> Outcome {
    let folder = tempdir()?;
    Model::at(1).save(&folder)?;
    std::fs::create_dir(folder.path().join("model.safetensors.index.json"))?;
    assert_fails(Model::at(2).save(in_files(&folder, 3)), ErrorKind::Io, "index.json");
    assert_eq!((step_at(&folder), listing(&folder).len()), (1, 2));
    Ok(())
}

#[test]
fn a_plain_write_that_stops_leaves_no_file_that_looks_whole() -> Outcome {
    let folder = tempdir()?;
    let save = Save::new(&folder).atomic(false).max_shard_bytes(2 * MIB);
    let save = save.progress(|p| if p.done() > 3 * MIB { Break(()) } else { Continue(()) });
    assert_fails(large(1).save(save), ErrorKind::Cancelled, "cannot save");
    assert!(listing(&folder).is_empty());
    Ok(())
}

#[test]
fn a_load_beside_saves_of_shards_always_finds_one_whole_set() -> Outcome {
    let folder = tempdir()?;
    let save = |step| Model::at(step).save(in_files(&folder, 6).sync(false));
    save(0)?;
    std::thread::scope(|scope| {
        let saver = scope.spawn(|| (1..=300).try_for_each(save));
        let mut latest = 0;
        while !saver.is_finished() {
            let step = step_at(&folder);
            assert!(step >= latest);
            latest = step;
        }
        Ok(saver.join().unwrap()?)
    })
}
