//! NCCL's calls, for when this library is opened under that name too, and the casts that go with them.
//!
//! Ranks meet in files of a temporary folder. Data takes the driver's own copies, so its checks apply.

use std::ffi::CStr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{env, fs, process, thread};

use half::{bf16, f16};

use super::memory::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};
use super::stream::cuStreamSynchronize;
use crate::driver::Handle;
use crate::status::Status;

const CASTS: [&CStr; 4] = [c"widen_f16", c"narrow_f16", c"widen_bf16", c"narrow_bf16"];
const FIRST_CAST: Handle = usize::MAX - CASTS.len();

fn download(from: u64, len: usize, stream: Handle) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // SAFETY: there is room for `len` bytes.
    let status = unsafe { cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), from, len, stream) };
    assert!(matches!(status, Status::Success));
    cuStreamSynchronize(stream);
    bytes
}

fn upload(to: u64, bytes: &[u8], stream: Handle) -> Status {
    // SAFETY: these are the slice's bytes. Pageable ones are taken at once.
    unsafe { cuMemcpyHtoDAsync_v2(to, bytes.as_ptr(), bytes.len(), stream) }
}

pub(super) fn cast_named(name: &CStr) -> Option<Handle> {
    CASTS.iter().position(|&cast| cast == name).map(|n| FIRST_CAST + n)
}

/// # Safety
/// If `function` is a cast, `arguments` point to its two addresses and its length.
pub(super) unsafe fn launch_cast(
    function: Handle,
    stream: Handle,
    arguments: *const *const u64,
) -> Option<Status> {
    let cast = function.checked_sub(FIRST_CAST)?;
    // SAFETY: the caller promises it.
    let (narrow, wide, len) =
        unsafe { (**arguments, **arguments.add(1), *(*arguments.add(2)).cast::<u32>() as usize) };
    if cast % 2 == 0 {
        let widen = |&it: &[u8; 2]| {
            if cast == 0 {
                f16::from_le_bytes(it).to_f32()
            } else {
                bf16::from_le_bytes(it).to_f32()
            }
        };
        let halves = download(narrow, 2 * len, stream);
        return Some(upload(
            wide,
            &Vec::from_iter(halves.as_chunks().0.iter().map(widen).flat_map(f32::to_le_bytes)),
            stream,
        ));
    }
    let narrowed = |it: f32| {
        if cast == 1 { f16::from_f32(it).to_le_bytes() } else { bf16::from_f32(it).to_le_bytes() }
    };
    let floats = download(wide, 4 * len, stream);
    Some(upload(
        narrow,
        &Vec::from_iter(
            floats.as_chunks().0.iter().flat_map(|&it| narrowed(f32::from_le_bytes(it))),
        ),
        stream,
    ))
}

struct Comm {
    folder: PathBuf,
    rank: i32,
    ranks: i32,
    calls: usize,
}

impl Comm {
    /// The bytes that each rank brings to this call.
    fn meet(&mut self, own: &[u8]) -> Vec<Vec<u8>> {
        self.calls += 1;
        let path = |rank| self.folder.join(format!("{}-{rank}", self.calls));
        let draft = path(self.rank).with_extension("tmp");
        fs::write(&draft, own)
            .and_then(|()| fs::rename(draft, path(self.rank)))
            .expect("a writable folder");
        let wait_for = |rank| loop {
            match fs::read(path(rank)) {
                Ok(bytes) => break bytes,
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        };
        let all: Vec<_> = (0..self.ranks).map(wait_for).collect();
        assert!(all.iter().all(|bytes| bytes.len() == own.len()), "the ranks' calls differ");
        all
    }
}

#[repr(C)]
struct Id([u8; 128]);

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut std::mem::MaybeUninit<Id>) -> u32 {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let name = format!("{:128}", format!("nccl-{}-{time}", process::id()));
    id.write(Id(std::array::from_fn(|n| name.as_bytes()[n])));
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(out: &mut *mut Comm, ranks: i32, id: Id, rank: i32) -> u32 {
    let folder = env::temp_dir().join(String::from_utf8_lossy(&id.0).trim_end());
    fs::create_dir_all(&folder).expect("a temporary folder");
    *out = Box::into_raw(Box::new(Comm { folder, rank, ranks, calls: 0 }));
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(_comm: Box<Comm>) -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclBroadcast(
    from: u64,
    to: u64,
    len: usize,
    of: u32,
    root: i32,
    comm: &mut Comm,
    stream: Handle,
) -> u32 {
    assert_eq!(of, 1, "only bytes are broadcast");
    upload(to, &comm.meet(&download(from, len, stream))[root as usize], stream) as u32
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    of: u32,
    how: u32,
    comm: &mut Comm,
    stream: Handle,
) -> u32 {
    assert_eq!((of, how), (7, 4), "only the mean of `f32` is known");
    let all = comm.meet(&download(from, 4 * count, stream));
    let sum =
        |n: usize| all.iter().map(|own| f32::from_le_bytes(own.as_chunks().0[n])).sum::<f32>();
    upload(
        to,
        &Vec::from_iter((0..count).flat_map(|n| (sum(n) / all.len() as f32).to_le_bytes())),
        stream,
    ) as u32
}
