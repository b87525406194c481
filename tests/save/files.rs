//! Paths, modes and links.

use std::fs;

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
fn only_a_folder_that_is_named_as_one_is_created() -> Outcome {
    let folder = tempdir()?;
    let missing = folder.path().join("missing/model.safetensors");
    assert_fails(Model::at(1).save(&missing), ErrorKind::Io, &missing.display().to_string());
    assert!(listing(&folder).is_empty());

    Model::at(1).save(folder.path().join("runs/first/"))?;
    assert_eq!(listing(folder.path().join("runs/first")), ["model.safetensors"]);
    Model::at(2).save(in_files(folder.path().join("second"), 2))?;
    assert_eq!(step_at(folder.path().join("second/model.safetensors.index.json")), 2);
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
    for (mode, atomic) in [(0o600, true), (0o666, true), (0o640, false), (0o444, true)] {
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
            std::os::unix::fs::symlink(blobs.path().join(&name), snapshot.path().join(&name))?;
        }
        Model::at(2).save(in_files(&snapshot, files).atomic(atomic))?;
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
