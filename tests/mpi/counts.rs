//! What each rank reads and sends does not grow with the group. MPI's profiling names count the calls.

use std::ffi::{c_int, c_void};
use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use paramtree::mpi::ffi::{self, MPI_Comm, MPI_Datatype as Type, MPI_Op};
use paramtree::ndarray::{Array2, Ix2};
use paramtree::{DeviceResident, Load, Param, Result, Sharding};

use crate::gpu::Outcome;
use crate::{as_rank, launch, succeed};

static CALLS: AtomicU64 = AtomicU64::new(0);

macro_rules! counted {
    ($($name:ident $real:ident($($argument:ident: $ty:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $ty),*) -> c_int {
            CALLS.fetch_add(1, Relaxed);
            // SAFETY: it is the same call.
            unsafe { ffi::$real($($argument),*) }
        }
    )*};
}

type In = *const c_void;
type Out = *mut c_void;
type Counts = *const c_int;

counted! {
    MPI_Bcast PMPI_Bcast(a: Out, b: c_int, c: Type, d: c_int, e: MPI_Comm);
    MPI_Allreduce PMPI_Allreduce(a: In, b: Out, c: c_int, d: Type, e: MPI_Op, f: MPI_Comm);
    MPI_Iallreduce PMPI_Iallreduce(a: In, b: Out, c: c_int, d: Type, e: MPI_Op, f: MPI_Comm, g: *mut ffi::MPI_Request);
    MPI_Allgather PMPI_Allgather(a: In, b: c_int, c: Type, d: Out, e: c_int, f: Type, g: MPI_Comm);
    MPI_Allgatherv PMPI_Allgatherv(a: In, b: c_int, c: Type, d: Out, e: Counts, f: Counts, g: Type, h: MPI_Comm);
    MPI_Alltoallv PMPI_Alltoallv(a: In, b: Counts, c: Counts, d: Type, e: Out, f: Counts, g: Counts, h: Type, i: MPI_Comm);
}

/// The calls of MPI that `work` makes, and the KiB that it reads.
fn cost<T>(work: impl FnOnce() -> Result<T>) -> Result<[u64; 2]> {
    let now = || {
        let io = fs::read_to_string("/proc/self/io").unwrap();
        [CALLS.load(Relaxed), io.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10]
    };
    let before = now();
    work().map(|_| now()).map(|after| [0, 1].map(|n| after[n] - before[n]))
}

/// 16 MiB, and a thousand small tensors.
fn model() -> Vec<Param<f32, Ix2>> {
    let matrix = |n: usize| {
        Array2::from_shape_fn(if n < 16 { (512, 512) } else { (2, 2) }, |(row, _)| (row + n) as f32)
    };
    (0..1016).map(|n| matrix(n).into()).collect()
}

#[test]
fn counts_stay_flat_from_2_to_16_ranks() -> Outcome {
    if let Some((group, folder)) = as_rank() {
        let (path, rows, mut model) =
            (folder.join("a.safetensors"), Sharding::new().split("{0..15}", 0), model());
        let (mut part, own) =
            (Vec::<Param>::new(), Load::new(&path).shard(group.rank(), group.size(), &rows));
        let costs = [
            cost(|| group.load(&mut model, &path))?,
            cost(|| group.load(&mut part, own.grow()))?,
            cost(|| group.save(&part, folder.join("saved"), &rows))?,
            cost(|| group.broadcast(&mut model, 0))?,
            cost(|| group.average_gradients(model.pack()?))?,
        ];
        println!("\ncosts {}", serde_json::to_string(&costs)?);
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    model().save(folder.path().join("a.safetensors"))?;
    let mut first = None;
    for ranks in [2, 4, 16] {
        let printed = succeed(&mut launch(ranks, folder.path()));
        let all = printed.lines().filter_map(|line| line.strip_prefix("costs "));
        let all: Vec<[[u64; 2]; 5]> = all.map(serde_json::from_str).collect::<Result<_, _>>()?;
        let most: [[u64; 2]; 5] = std::array::from_fn(|work| {
            [0, 1].map(|n| all.iter().map(|it| it[work][n]).max().unwrap())
        });
        println!(
            "{ranks} ranks, [calls, KiB] of load, sharded load, save, broadcast and average: {most:?}"
        );
        assert_eq!(most.map(|it| it[0]), first.get_or_insert(most).map(|it| it[0]));
        assert!(
            most[..2].iter().all(|it| it[1] < (16 << 10) / ranks as u64 + 200) && most[4][0] < 15
        );
    }
    Ok(())
}
