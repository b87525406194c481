//! The mean of gradients over all ranks.

use mpi::datatype::{Partition, PartitionMut};
use mpi::traits::CommunicatorCollectives;

use super::Group;
use super::exchange::Operation;
use super::lend::{Which, lend};
use crate::dtype::{DType, cast_part};
use crate::error::{Quoted, Result, bail};
use crate::load::Sharding;
use crate::memory::Buffer;
use crate::tensor::AnyTensor;
use crate::tree::{self, DeviceResident, Inventory, Item, change_leaves};

const DTYPES: [DType; 4] = [DType::F32, DType::BF16, DType::F16, DType::F64];

pub(super) fn average(group: &Group, tree: &mut impl DeviceResident) -> Result<()> {
    let list = || {
        let (hold, mut leaves) = (tree::hold(tree)?, Inventory::of_leaves(tree)?);
        leaves.retain(|leaf| leaf.as_leaf().is_trainable());
        let lines = leaves.iter().map(describe).collect::<Result<_>>()?;
        Ok(((hold, leaves), lines))
    };
    let (_hold, leaves) = group.agree_to("average_gradients", list())?;
    let has_grad = group.any(leaves.iter().map(|leaf| leaf.grad.is_some()));
    let leaves: Vec<_> =
        leaves.into_iter().zip(has_grad).filter_map(|(leaf, has)| has.then_some(leaf)).collect();
    let ids_of = |dtype| {
        leaves.iter().filter(|it| it.tensor.dtype() == dtype).map(|it| it.id).collect::<Vec<_>>()
    };
    let ids = DTYPES.map(ids_of);
    group.agree(add_zeros(tree, &leaves))?;
    drop(leaves);

    for (dtype, ids) in DTYPES.into_iter().zip(ids).filter(|(_, ids)| !ids.is_empty()) {
        lend(tree, &ids, Which::Gradients, |buffers| {
            let own =
                buffers.and_then(|all| all.iter_mut().try_for_each(Buffer::unshare).map(|()| all));
            group.exchange(group.agree(own)?, Operation::Average(dtype))
        })?;
    }
    Ok(())
}

fn describe(leaf: &Item) -> Result<String> {
    let (path, dtype, shape) = (Quoted(leaf.path()), leaf.tensor.dtype(), leaf.tensor.shape());
    match leaf.grad.as_deref() {
        Some(grad) if !DTYPES.contains(&dtype) => {
            bail!(Mismatch, "{path} has a gradient of {}, which has no mean", grad.dtype())
        }
        Some(grad) if grad.shape() != shape || grad.is_lazy() => {
            bail!(Mismatch, "the gradient of {path} does not fit it")
        }
        _ => Ok(format!("the trainable parameter {path} as {dtype}{shape:?}")),
    }
}

/// Gives a gradient to the leaves that have one only on other ranks.
fn add_zeros(tree: &mut impl DeviceResident, leaves: &[Item]) -> Result<()> {
    let (ids, values): (Vec<_>, Vec<_>) =
        leaves.iter().filter(|it| it.grad.is_none()).map(|it| (it.id, &it.tensor)).unzip();
    if ids.is_empty() {
        return Ok(());
    }
    let zeros = AnyTensor::zeros_like(&values)?;
    change_leaves(tree, &ids, |n, mut leaf| leaf.put_grad(zeros[n].clone()))
}

/// Each rank gets everyone's copy of one slice of a bucket, sums those in the order of the ranks, and
/// hands the mean to all. So all have the same bits, and 16-bit floats travel as they are.
#[derive(Default)]
pub(super) struct Averager {
    copies: Vec<u8>,
    mean: Vec<u8>,
}

impl Averager {
    pub fn average(&mut self, group: &Group, dtype: DType, bucket: &mut [u8]) {
        let (ranks, size) = (group.size(), dtype.size());
        let slices = (0..ranks).map(|rank| Sharding::chunk(bucket.len() / size, rank, ranks));
        let (starts, lens): (Vec<_>, Vec<_>) =
            slices.map(|it| ((it.start * size) as i32, (it.len() * size) as i32)).unzip();
        let (own, len) = (group.rank(), lens[group.rank()]);
        let (copies, mean) =
            (front(&mut self.copies, len as usize * ranks), front(&mut self.mean, len as usize));

        // A rank's own copy stays where it is.
        let (mut sent, mut received) = (lens.clone(), vec![len; ranks]);
        (sent[own], received[own]) = (0, 0);
        let places: Vec<_> = (0..ranks as i32).map(|rank| rank * len).collect();
        group.comm.all_to_all_varcount_into(
            &Partition::new(&*bucket, sent, &starts[..]),
            &mut PartitionMut::new(&mut *copies, received, &places[..]),
        );
        let mut terms: Vec<_> = places.iter().map(|&at| &copies[at as usize..]).collect();
        terms[own] = &bucket[starts[own] as usize..];
        match dtype {
            DType::F64 => mean_of_f64(&terms, mean),
            _ => mean_in_f32(dtype, &terms, mean),
        }
        group.comm.all_gather_varcount_into(&*mean, &mut PartitionMut::new(bucket, lens, starts));
    }
}

fn front(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    // Open MPI takes the address of a vector with no memory for `MPI_IN_PLACE`.
    buffer.resize(len.max(buffer.len()).max(1), 0);
    &mut buffer[..len]
}

/// Each of `copies` is at least as long as `mean`.
fn mean_in_f32(dtype: DType, copies: &[&[u8]], mean: &mut [u8]) {
    const AT_ONCE: usize = 2048;
    let step = AT_ONCE * dtype.size();
    // A mean lies between its terms, so no cast overflows.
    let cast = |from, bytes: &[u8], to, out: &mut [u8]| {
        cast_part(from, bytes, 0, to, out).expect("it is in range")
    };
    let (mut sums, mut wide) = ([[0; 4]; AT_ONCE], [[0; 4]; AT_ONCE]);
    for (n, out) in mean.chunks_mut(step).enumerate() {
        let count = out.len() / dtype.size();
        let (sums, wide) = (&mut sums[..count], &mut wide[..count]);
        let mut terms = copies.iter().map(|copy| &copy[n * step..][..out.len()]);
        terms
            .by_ref()
            .take(1)
            .for_each(|term| cast(dtype, term, DType::F32, sums.as_flattened_mut()));
        for mut term in terms {
            if dtype != DType::F32 {
                cast(dtype, term, DType::F32, wide.as_flattened_mut());
                term = wide.as_flattened();
            }
            for (sum, &term) in sums.iter_mut().zip(term.as_chunks().0) {
                *sum = (f32::from_le_bytes(*sum) + f32::from_le_bytes(term)).to_le_bytes();
            }
        }
        let ranks = copies.len() as f32;
        sums.iter_mut().for_each(|sum| *sum = (f32::from_le_bytes(*sum) / ranks).to_le_bytes());
        cast(DType::F32, sums.as_flattened(), dtype, out);
    }
}

fn mean_of_f64(copies: &[&[u8]], mean: &mut [u8]) {
    for (n, out) in mean.as_chunks_mut().0.iter_mut().enumerate() {
        let sum: f64 = copies.iter().map(|copy| f64::from_le_bytes(copy.as_chunks().0[n])).sum();
        *out = (sum / copies.len() as f64).to_le_bytes();
    }
}
