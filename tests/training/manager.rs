//! The checkpoints of a run, and other ways to save.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::mpsc;
use std::task::{Context, Wake, Waker};

use paramtree::{Better, CheckpointManager, DeviceResident, ErrorKind, Save};
use tempfile::tempdir;

use crate::{Net, Outcome, assert_fails, net};

fn listing(folder: impl AsRef<Path>) -> Vec<String> {
    let names = folder
        .as_ref()
        .read_dir()
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap());
    names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

#[test]
fn it_keeps_the_last_and_the_best_across_restarts_and_spares_all_else() -> Outcome {
    for most in [u64::MAX, 16] {
        let folder = tempdir()?;
        net(1).save(folder.path().join("step-0.safetensors"))?;
        net(1).save(folder.path().join("step-1-00001-of-00009.safetensors"))?;
        let manager = || {
            let manager = CheckpointManager::new(&folder).keep_last(2).keep_best(1, Better::Higher);
            manager.options(move |save| save.max_shard_bytes(most))
        };
        for (step, metric) in
            (1..).zip([Some(0.1), Some(0.7), Some(f64::NAN), None, Some(0.7), Some(0.2)])
        {
            manager().save(&net(step as usize), step, metric)?;
        }
        assert_eq!((manager().steps()?, manager().best()?), (vec![2, 5, 6], Some(2)));
        let others =
            listing(&folder).into_iter().filter(|name| !["2", "5", "6"].contains(&&name[5..6]));
        assert_eq!(
            Vec::from_iter(others),
            ["step-0.safetensors", "step-1-00001-of-00009.safetensors"]
        );

        let mut model = Net::default();
        assert_eq!((manager().resume(&mut model)?, model), (Some(6), net(6)));
        assert_fails(manager().resume(&mut net(9)), ErrorKind::Mismatch, "layers.");
        assert_fails(
            manager().save(&net(1), 3, None),
            ErrorKind::InvalidInput,
            "has step 6 already",
        );
    }
    Ok(())
}

#[test]
fn a_failed_save_removes_nothing_and_a_damaged_one_is_passed_over() -> Outcome {
    let folder = tempdir()?;
    let mut saves = CheckpointManager::new(folder.path().join("new")).keep_last(2);
    assert_eq!(saves.resume(&mut net(1))?, None);
    (1..=2).try_for_each(|step| saves.save(&net(1), step, None))?;
    let mut saves = saves.options(|save| save.progress(|_| ControlFlow::Break(())));
    saves.save(&net(1), 3, None)?;
    assert_fails(saves.wait(), ErrorKind::Cancelled, "step-3");
    assert_eq!(saves.steps()?, [1, 2]);

    let again = || CheckpointManager::new(folder.path().join("new"));
    fs::File::options().write(true).open(saves.path(2))?.set_len(100)?;
    assert_eq!(again().resume(&mut net(1))?, Some(1));
    fs::remove_file(saves.path(1))?;
    assert_fails(again().resume(&mut net(1)), ErrorKind::Format, "step-2");
    Ok(())
}

#[test]
fn a_checkpoint_of_a_later_version_is_not_taken_for_a_damaged_one() -> Outcome {
    let folder = tempdir()?;
    let mut saves = CheckpointManager::new(&folder);
    saves.save(&net(1), 1, None)?;
    saves.wait()?;
    let header = br#"{"__metadata__":{"paramtree.version":"2"}}"#;
    fs::write(saves.path(2), [&(header.len() as u64).to_le_bytes()[..], header].concat())?;
    assert_fails(saves.resume(&mut net(1)), ErrorKind::Format, "newer paramtree");
    assert_fails(saves.save(&net(1), 2, None), ErrorKind::Format, "newer paramtree");
    Ok(())
}

#[test]
fn a_run_that_an_earlier_version_saved_is_resumed() -> Outcome {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/fixtures/run");
    if std::env::var_os("PARAMTREE_BLESS").is_some() && !Path::new(folder).exists() {
        let mut saves = CheckpointManager::new(folder);
        [0.5, 0.75]
            .into_iter()
            .zip(1..)
            .try_for_each(|(loss, step)| saves.save(&net(2), step, loss))?;
    }
    let (mut saves, mut model) =
        (CheckpointManager::new(folder).keep_best(1, Better::Lower), Net::default());
    assert_eq!((saves.resume(&mut model)?, saves.best()?, model), (Some(2), Some(1), net(2)));
    Ok(())
}

#[test]
fn a_writer_gets_the_bytes_that_a_file_would() -> Outcome {
    let folder = tempdir()?;
    for name in ["a.safetensors", "a.pt", "a.npz"] {
        let mut bytes = Vec::new();
        net(2).save_to(&mut bytes, Save::new(name).metadata("a", "b"))?;
        net(2).save(Save::new(folder.path().join(name)).metadata("a", "b"))?;
        assert_eq!(bytes, fs::read(folder.path().join(name))?);
        assert_fails(net(2).save_to(&mut [0; 9][..], name), ErrorKind::Io, "");
    }
    assert_fails(
        net(2).save_to(Vec::new(), Save::new("a").max_shard_bytes(1)),
        ErrorKind::InvalidInput,
        "shards",
    );
    Ok(())
}

#[test]
fn an_awaited_save_wakes_its_task_and_never_blocks_it() -> Outcome {
    struct Task(mpsc::Sender<()>);
    impl Wake for Task {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let (folder, (release, held), (task, woken)) =
        (tempdir()?, mpsc::channel::<()>(), mpsc::channel());
    let save = Save::new(&folder).progress(move |_| ControlFlow::Continue(_ = held.recv()));
    let mut saving = std::pin::pin!(net(1).save_in_background(save)?);
    let waker = Waker::from(std::sync::Arc::new(Task(task)));
    assert!(saving.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    drop(release);
    woken.recv()?;
    assert!(matches!(
        saving.poll(&mut Context::from_waker(&waker)),
        std::task::Poll::Ready(Ok(()))
    ));
    assert_eq!(listing(&folder), ["model.safetensors"]);
    Ok(())
}
