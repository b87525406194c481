//! Paths, modes and links.

use std::{fs, io};

use paramtree::{Checkpoint, DeviceResident, ErrorKind, Format, Save};
use tempfile::tempdir;

use crate::common::*;

#[test]
fn the_extension_chooses_the_format() -> Outcome {
    let folder = tempdir()?;
    let cases = [
        (Format::Safetensors, &["a.safetensors", "b", "c.step100"][..]),
        (Format::Torch, &["d.pt", "e.pth", "f.bin", "g.ckpt", "h.PT"]),
        (Format::Npz, &["i.npz"]),
    ];
    for (format, names) in cases {
        for path in names.iter().map(|name| folder.path().join(name)) {
            Model::at(1).save(path.to_str().unwrap())?;
            assert_eq!(Checkpoint::open(&path)?.format(), format);
        }
    }
    Ok(())
}

#[test]
fn missing_folders_are_created() -> Outcome {
    let folder = tempdir()?;
    for (name, atomic) in [("a/b/model.pt", true), ("c/d/model.pt", false)] {
        Model::at(1).save(Save::new(folder.path().join(name)).atomic(atomic))?;
        assert_eq!(step_at(folder.path().join(name)), 1);
    }
    let error = Model::at(1).save(folder.path().join("a/b/model.pt/model.pt")).unwrap_err();
    assert_eq!(error.downcast_ref().map(io::Error::kind), Some(io::ErrorKind::NotADirectory));

    Model::at(1).save(folder.path().join("runs/first/"))?;
    assert_eq!(listing(folder.path().join("runs/first")), ["model.safetensors"]);
    Model::at(2).save(in_files(folder.path().join("second"), 2))?;
    assert_eq!(step_at(folder.path().join("second/model.safetensors.index.json")), 2);
    Ok(())
}

#[test]
fn the_extension_of_another_format_is_refused() -> Outcome {
    let folder = tempdir()?;
    for extension in "keras msgpack pkl PKL h5 onnx npy tflite pb joblib pt.gz zip".split(' ') {
        let name = format!("new/model.{extension}");
        assert_fails(Model::at(1).save(folder.path().join(&name)), ErrorKind::Format, &name);
    }
    assert!(listing(&folder).is_empty());
    Ok(())
}

#[test]
fn a_read_only_file_index_or_shard_is_not_replaced() -> Outcome {
    for (earlier, protected) in [(1, 0), (2, 1), (2, 2)] {
        let folder = tempdir()?;
        Model::at(1).save(in_files(&folder, earlier))?;
        let before = listing(&folder);
        protect(&folder.path().join(&before[protected]))?;
        for (files, atomic) in [(1, true), (1, false), (3, true), (3, false)] {
            let outcome = Model::at(2).save(in_files(&folder, files).atomic(atomic));
            assert_fails(outcome, ErrorKind::Io, &format!("{} is read-only", before[protected]));
            assert_eq!((step_at(&folder), &listing(&folder)), (1, &before));
        }
    }
    Ok(())
}

#[test]
fn a_file_that_is_made_read_only_during_a_save_is_not_replaced() -> Outcome {
    let folder = tempdir()?;
    let path = folder.path().join("model.pt");
    Model::at(1).save(&path)?;
    let save = Save::new(&path).progress(move |_| {
        protect(&path).unwrap();
        std::ops::ControlFlow::Continue(())
    });
    assert_fails(Model::at(2).save(save), ErrorKind::Io, "read-only");
    assert_eq!((step_at(&folder), listing(&folder).len()), (1, 1));
    Ok(())
}

fn protect(path: &std::path::Path) -> io::Result<()> {
    let mut permissions = path.metadata()?.permissions();
    permissions.set_readonly(true);
    fs::set_permissions(path, permissions)
}

#[cfg(unix)]
#[test]
fn shards_of_a_name_with_a_backslash_can_be_read_and_replaced() -> Outcome {
    for atomic in [true, false] {
        let folder = tempdir()?;
        let path = folder.path().join("a\\b.safetensors");
        for (step, files) in (1..).zip([1, 2, 3, 1]) {
            Model::at(step).save(in_files(&path, files).atomic(atomic))?;
            assert_eq!(step_at(&path), step);
            assert_eq!(listing(&folder).len(), files + usize::from(files > 1));
        }
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn a_name_that_is_too_long_for_shards_keeps_the_earlier_file() -> Outcome {
    let folder = tempdir()?;
    let path = folder.path().join("x".repeat(240) + ".pt");
    Model::at(1).save(&path)?;
    for atomic in [true, false] {
        assert_fails(Model::at(2).save(in_files(&path, 2).atomic(atomic)), ErrorKind::Io, "long");
        assert_eq!((step_at(&path), listing(&folder).len()), (1, 1));
    }
    Ok(())
}

#[test]
fn saving_over_the_file_that_was_loaded_works() -> Outcome {
    let folder = tempdir()?;
    for (name, atomic) in NAMES.into_iter().flat_map(|name| [(name, true), (name, false)]) {
        let path = folder.path().join(name);
        Model::at(3).save(&path)?;
        let mut model = Model::at(0);
        model.load(&path)?;
        model.save(Save::new(&path).atomic(atomic))?;
        assert_eq!(step_at(&path), 3);
        assert_holds(&path, &model);
    }
    assert_eq!(listing(&folder).len(), NAMES.len());
    Ok(())
}

#[test]
fn the_same_model_gives_the_same_bytes() -> Outcome {
    let (first, second) = (tempdir()?, tempdir()?);
    for name in NAMES {
        let (first, second) = (first.path().join(name), second.path().join(name));
        Model::with_width(2, 9000).save(&second)?;
        Model::at(1).save(&first)?;
        Model::at(1).save(Save::new(&second).atomic(false).sync(false))?;
        assert_eq!(fs::read(first)?, fs::read(second)?);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn any_valid_file_name_works() -> Outcome {
    use std::os::unix::ffi::OsStrExt;
    let folder = tempdir()?;
    let not_utf8 = folder.path().join(std::ffi::OsStr::from_bytes(b"mod\xe8le.pt"));
    for path in [&not_utf8, &folder.path().join("a b"), &folder.path().join("x".repeat(255))] {
        Model::at(1).save(path)?;
        assert_eq!(step_at(path), 1);
    }
    assert_eq!(listing(&folder).len(), 3);
    Model::at(2).save(in_files(&not_utf8, 2))?;
    assert_eq!(step_at(&not_utf8), 2);
    assert_eq!(listing(&folder).len(), 5, "an index and two shards replace the one file");
    Ok(())
}

#[cfg(unix)]
#[test]
fn new_files_keep_the_earlier_mode() -> Outcome {
    use std::os::unix::fs::PermissionsExt;
    for (mode, atomic) in [(0o600, true), (0o666, true), (0o640, false)] {
        let folder = tempdir()?;
        let path = folder.path().join("model.safetensors");
        Model::at(1).save(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(mode))?;
        for files in [1, 2, 3, 1] {
            Model::at(2).save(in_files(&path, files).atomic(atomic))?;
            for entry in fs::read_dir(&folder)? {
                assert_eq!(entry?.metadata()?.permissions().mode() & 0o777, mode);
            }
        }
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn saving_into_a_hub_snapshot_leaves_its_blobs_alone() -> Outcome {
    for (earlier, files, atomic) in [(1, 1, true), (1, 1, false), (2, 2, true), (2, 1, false)] {
        let (blobs, snapshot) = (tempdir()?, tempdir()?);
        Model::at(1).save(in_files(&blobs, earlier))?;
        for name in listing(&blobs) {
            protect(&blobs.path().join(&name))?;
            std::os::unix::fs::symlink(blobs.path().join(&name), snapshot.path().join(&name))?;
        }
        // The second save finds the mode that the first one gave.
        (0..2).try_for_each(|_| Model::at(2).save(in_files(&snapshot, files).atomic(atomic)))?;
        assert_eq!((step_at(&blobs), step_at(&snapshot)), (1, 2));
        assert!(listing(&snapshot).iter().all(|name| !snapshot.path().join(name).is_symlink()));
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_special_file_is_not_replaced() -> Outcome {
    let folder = tempdir()?;
    let pipe = folder.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status()?.success());
    assert_fails(Model::at(1).save(&pipe), ErrorKind::Io, "not a regular file");
    assert!(pipe.exists() && !pipe.is_file());
    Ok(())
}
