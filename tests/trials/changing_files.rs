//! A file that another program cuts or rewrites in the middle of a load.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::SystemTime;

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{DeviceResident, ErrorKind, Load, Save, Tensor, Tuning, convert};

use crate::gpu::{Outcome, Setup};
use crate::random::{Random, for_seeds};
use crate::{MIB, NAMES};

const LAYERS: usize = 3;
const LEN: usize = 2 * MIB;

fn model(value: u8) -> Vec<Tensor<u8, Ix1>> {
    (0..LAYERS).map(|_| Array1::from(vec![value; LEN]).into()).collect()
}

fn holds(model: &[Tensor<u8, Ix1>], value: u8) -> bool {
    model.iter().all(|layer| layer.to_bytes().unwrap() == vec![value; LEN])
}

/// A load that calls `change` once `moment` bytes have been read.
fn interrupted(path: &Path, moment: usize, change: impl FnOnce() + Send + 'static) -> Load {
    let mut change = Some(change);
    Load::new(path).progress(move |progress| {
        if let Some(change) = change.take_if(|_| progress.done() >= moment as u64) {
            change();
        }
        ControlFlow::Continue(())
    })
}

#[test]
fn a_cut_at_any_moment_gives_the_whole_model_or_an_error_that_changes_nothing() {
    Setup::new().alone().run(|_| {
        let (folder, mut errors) = (tempfile::tempdir()?, 0);
        for_seeds(24, |seed| {
            let mut random = Random(seed);
            Tuning::new().chunk_bytes(MIB).threads(1 + random.below(3)).apply();
            let path = folder.path().join(random.pick(&NAMES));
            model(2).save(Save::new(&path).sync(false))?;
            let (file, len) =
                (File::options().write(true).open(&path)?, random.below(LAYERS * LEN));
            let cut = move || file.set_len(len as u64).unwrap();

            let mut tree = model(1).copy_to(random.pick(&["cpu", "native:1", "cuda:0"]))?;
            let held = tree.device().allocated_bytes();
            match tree.load(interrupted(&path, random.below(LAYERS * LEN), cut)) {
                Ok(_) => assert!(holds(&tree, 2)),
                Err(error) => {
                    assert!(matches!(error.kind(), ErrorKind::Format | ErrorKind::Io), "{error}");
                    assert!(error.to_string().contains("model."), "{error}");
                    assert!(holds(&tree, 1) && tree.device().allocated_bytes() == held);
                    errors += 1;
                }
            }
            Ok(())
        })?;
        assert!(errors > 0, "no cut came in time");
        Ok(())
    });
}

#[test]
fn a_save_over_a_file_does_not_disturb_its_load() -> Outcome {
    let folder = tempfile::tempdir()?;
    for atomic in [true, false] {
        let save = Save::new(&folder).sync(false).atomic(atomic);
        model(2).save(save.clone())?;
        let mut tree = model(1);
        tree.load(interrupted(folder.path(), 1, || model(3).save(save).unwrap()))?;
        assert!(holds(&tree, 2));
        assert!(fs::read(folder.path().join(NAMES[0]))?.ends_with(&[3; 100]));
    }
    Ok(())
}

#[test]
fn a_file_that_is_rewritten_in_place_is_an_error_and_never_a_mix() -> Outcome {
    let folder = tempfile::tempdir()?;
    for name in NAMES {
        let (path, target) = (folder.path().join(name), folder.path().join("out.safetensors"));
        model(3).save(Save::new(&path).sync(false))?;
        let newer = fs::read(&path)?;
        let rewritten = || -> Outcome<Load> {
            model(2).save(Save::new(&path).sync(false))?;
            // A file system's clock may not tick between two writes.
            File::options().write(true).open(&path)?.set_modified(SystemTime::UNIX_EPOCH)?;
            let (place, newer) = (path.clone(), newer.clone());
            Ok(Load::new(&path).rename_with(move |key| {
                fs::write(&place, &newer).unwrap();
                key.into()
            }))
        };
        let mut tree = model(1);
        let loaded = tree.load(rewritten()?).map(drop);
        for error in [loaded, convert(rewritten()?, &target)].map(Result::unwrap_err) {
            assert!(error.to_string().contains(name), "{error}");
        }
        assert!(holds(&tree, 1) && !target.exists());
    }
    Ok(())
}
