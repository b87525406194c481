//! Saves to a disk that is full, whose syncs fail, or whose folder holds many files.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{OsString, c_int};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{fs, iter};

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{DeviceResident, ErrorKind, Result, Save, Tensor};

use crate::gpu::{self, Outcome};
use crate::{KIB, NAMES};

const LAYERS: usize = 4;
const LEN: usize = 12 * KIB;

/// Every change from one number of files to another.
const CHANGES: [(usize, usize); 4] = [(1, 1), (1, 2), (2, 1), (2, 4)];

fn save(value: u8, save: Save, files: usize) -> Result<()> {
    let model = vec![Tensor::from(Array1::from_elem(LEN, value)); LAYERS];
    model.save(if files > 1 { save.max_shard_bytes((LAYERS / files * LEN) as u64) } else { save })
}

/// The value in the checkpoint, which must be whole if there is one.
fn value_at(path: &Path) -> Option<u8> {
    let mut model = vec![Tensor::<u8, Ix1>::default(); LAYERS];
    model.load(path).ok()?;
    let value = model[0].view().unwrap()[0];
    assert!(model.iter().all(|layer| layer.to_bytes().unwrap() == [value; LEN]));
    Some(value)
}

fn listing(folder: &Path) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// A file system of 256 KiB, mounted where only a child process and its parent see it.
struct SmallDisk {
    holder: Child,
    root: PathBuf,
}

impl SmallDisk {
    fn mount(folder: &Path) -> Option<Self> {
        let script = r#"mount -t tmpfs -o size=256k none "$0" && echo && exec cat"#;
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(folder);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let holder = command.spawn().ok()?;
        let root = format!("/proc/{}/root{}", holder.id(), folder.display()).into();
        let mut disk = Self { holder, root };
        disk.holder.stdout.as_mut()?.read_exact(&mut [0]).ok()?;
        disk.root.is_dir().then_some(disk)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        self.holder.wait().unwrap();
    }
}

#[test]
fn a_disk_that_fills_at_any_point_keeps_the_earlier_checkpoint() -> Outcome {
    let folder = tempfile::tempdir()?;
    let Some(disk) = SmallDisk::mount(folder.path()) else {
        gpu::skip("`unshare`, and the right to mount in a namespace of its own");
        return Ok(());
    };
    for (name, (earlier, new)) in NAMES.into_iter().flat_map(|name| iter::repeat(name).zip(CHANGES))
    {
        if name.ends_with("npz") && earlier + new > 2 {
            continue;
        }
        let folder = tempfile::tempdir_in(&disk.root)?;
        let path = folder.path().join(name);
        save(1, Save::new(&path), earlier)?;
        let mut filler = fs::File::create(folder.path().join("filler"))?;
        io::copy(&mut io::repeat(0), &mut filler).unwrap_err();

        let (before, mut failures) = (listing(folder.path())?, 0);
        while let Err(error) = save(2, Save::new(&path), new) {
            let cause = error.downcast_ref().map(io::Error::kind);
            assert_eq!(cause, Some(io::ErrorKind::StorageFull), "{error}");
            assert!(error.to_string().contains(name), "{error}");
            assert_eq!((value_at(&path), &listing(folder.path())?), (Some(1), &before));
            filler.set_len(filler.metadata()?.len() - 4 * KIB as u64)?;
            failures += 1;
        }
        assert!(value_at(&path) == Some(2) && failures >= LAYERS * LEN / (4 * KIB));
    }
    Ok(())
}

thread_local! {
    /// The syncs of this thread that are left before one fails.
    static HEALTHY_SYNCS: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Takes the place of the C library's, in this test binary.
#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    let fails =
        HEALTHY_SYNCS.replace(HEALTHY_SYNCS.get().and_then(|n| n.checked_sub(1))) == Some(0);
    if !fails {
        // SAFETY: the call takes no memory.
        return unsafe { libc::syscall(libc::SYS_fsync, file) } as c_int;
    }
    // SAFETY: the place is this thread's `errno`.
    unsafe { *libc::__errno_location() = libc::EIO };
    -1
}

#[test]
fn whichever_sync_fails_the_error_tells_which_checkpoint_is_there() -> Outcome {
    for ((earlier, new), atomic) in CHANGES.into_iter().flat_map(|c| [(c, true), (c, false)]) {
        let mut seen = Vec::new();
        for healthy in 0.. {
            let folder = tempfile::tempdir()?;
            let (path, plain) = (folder.path(), Save::new(&folder).sync(false));
            save(1, plain.clone(), earlier)?;
            HEALTHY_SYNCS.set(Some(healthy));
            let outcome = save(2, Save::new(path).atomic(atomic), new);
            if HEALTHY_SYNCS.take().is_some() {
                outcome?;
                break;
            }
            let error = outcome.unwrap_err();
            let told = match error.checkpoint_left() {
                paramtree::CheckpointLeft::Earlier => Some(1),
                paramtree::CheckpointLeft::New => Some(2),
                paramtree::CheckpointLeft::Neither => None,
                other => panic!("a disk has left {other:?}"),
            };
            assert_eq!((error.kind(), value_at(path)), (ErrorKind::Io, told), "{error}");
            seen.push(told);
            if atomic && told == Some(2) && earlier > 1 {
                // A power cut could still bring their index back.
                assert!(path.join("model-00002-of-00002.safetensors").exists());
            }

            save(3, plain, 1)?;
            assert_eq!(listing(path)?, [NAMES[0]]);
        }
        seen.dedup();
        assert_eq!(seen, [atomic.then_some(1), Some(2)]);
    }
    Ok(())
}

#[cfg(target_env = "gnu")]
mod crowded {
    use std::sync::LazyLock;

    use super::*;

    thread_local! {
        static ENTRIES_READ: Cell<usize> = const { Cell::new(0) };
    }

    type ReadDir = unsafe extern "C" fn(*mut libc::DIR) -> *mut libc::dirent64;

    /// Takes the place of the C library's, in this test binary.
    #[unsafe(no_mangle)]
    unsafe extern "C" fn readdir64(folder: *mut libc::DIR) -> *mut libc::dirent64 {
        // SAFETY: the C library has a function of this name and type.
        static REAL: LazyLock<ReadDir> = LazyLock::new(|| unsafe {
            std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"readdir64".as_ptr()))
        });
        ENTRIES_READ.set(ENTRIES_READ.get() + 1);
        // SAFETY: the caller keeps that function's contract.
        unsafe { REAL(folder) }
    }

    #[test]
    fn saves_into_one_folder_list_a_bounded_part_of_it_and_still_tidy_up() -> Outcome {
        const SAVES: usize = 1500;
        let (folder, tiny) = (tempfile::tempdir()?, [Tensor::from(Array1::<u8>::ones(1))]);
        let litter = folder.path().join(".paramtree-00112233aabbccdd-head.tmp");
        ENTRIES_READ.set(0);
        for step in 0..SAVES {
            if step == SAVES - 20 {
                fs::File::create(&litter)?.set_modified(std::time::UNIX_EPOCH)?;
            }
            tiny.save(Save::new(folder.path().join(format!("{step}.pt"))).sync(false))?;
        }
        let read = ENTRIES_READ.get();
        assert!((1..=110 * SAVES).contains(&read), "{read} entries were read");
        assert!(!litter.exists());
        Ok(())
    }
}
