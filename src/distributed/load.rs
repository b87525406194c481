//! A load in which each tensor is read by one rank, and passed on while the next ones are read.

use std::sync::mpsc;
use std::thread;

use super::Group;
use super::exchange::{Operation, buckets};
use crate::catalog::Catalog;
use crate::catalog::read::{Job, check_all, read_all, total_bytes};
use crate::device::Device;
use crate::engine::{self, Observer, Piece, Request, heartbeat};
use crate::error::{Quoted, Result, err};
use crate::load::{Load, LoadReport};
use crate::memory::Buffer;
use crate::tensor::AnyTensor;
use crate::tree::DeviceResident;

pub(super) fn load(
    group: &Group,
    tree: &mut impl DeviceResident,
    load: &Load,
) -> Result<LoadReport> {
    let mut all_have_failed = false;
    let loaded = match load.in_place || load.mapped.is_some() {
        true => Err(err!(
            InvalidInput,
            "a group cannot load `in_place` or `mapped`; a packed tree keeps its addresses"
        )),
        false => load.fill_with(
            tree,
            Some(&mut |catalog, jobs, is_part| {
                read(group, catalog, jobs, is_part, &load.observer)
                    .inspect_err(|_| all_have_failed = true)
            }),
        ),
    };
    // Otherwise the others wait at a vote: their first, if this rank got no further than its plan.
    if all_have_failed { loaded } else { group.agree(loaded) }
}

fn read(
    group: &Group,
    catalog: &Catalog,
    jobs: &[Job<'_>],
    is_part: &dyn Fn(&str) -> bool,
    observer: &Observer,
) -> Result<Vec<AnyTensor>> {
    let (own, mut common): (Vec<_>, Vec<_>) = (0..jobs.len()).partition(|&n| is_part(jobs[n].key));
    common.sort_by_key(|&n| jobs[n].position(catalog));
    let [own_jobs, common_jobs] =
        [&own, &common].map(|places| places.iter().map(|&n| jobs[n]).collect::<Vec<_>>());
    let describe = || {
        check_all(catalog, jobs)?;
        let files =
            format!("files of {} bytes", catalog.inputs.iter().map(|it| it.len()).sum::<u64>());
        let line =
            |job: &Job<'_>| format!("{} as {}{:?}", Quoted(job.key), job.dtype, job.recipe.shape());
        let lens = common_jobs.iter().map(Job::byte_len).collect::<Result<Vec<_>>>()?;
        let lines = common_jobs
            .iter()
            .map(line)
            .chain([files, format!("the values {:x}", values_hash(catalog))]);
        Ok(((lens, total_bytes(jobs)?), lines.collect()))
    };
    let (lens, total) = group.agree_to("load", describe())?;
    let shared = read_shared(group, catalog, (&common_jobs, &lens), &observer.part(0, total))?;
    let parts =
        read_all(catalog, &own_jobs, &observer.part(lens.iter().sum::<usize>() as u64, total));

    let mut tensors: Vec<_> =
        common.into_iter().zip(shared).chain(own.into_iter().zip(group.agree(parts)?)).collect();
    tensors.sort_unstable_by_key(|&(n, _)| n);
    Ok(tensors.into_iter().map(|(_, tensor)| tensor).collect())
}

/// Two steps of one run have files of one length, but as a rule not the same values.
fn values_hash(catalog: &Catalog) -> u64 {
    super::agree::hash_of(Vec::from_iter(
        catalog.values.iter().map(|(key, value)| (key, value.to_text())),
    ))
}

fn read_shared(
    group: &Group,
    catalog: &Catalog,
    (jobs, lens): (&[Job<'_>], &[usize]),
    observer: &Observer,
) -> Result<Vec<AnyTensor>> {
    if group.size() == 1 {
        return read_all(catalog, jobs, observer);
    }
    let mut loads = vec![0; group.size()];
    let assign = |bucket: std::ops::Range<usize>| {
        let rank = (0..loads.len()).min_by_key(|&rank| loads[rank]).unwrap_or(0);
        loads[rank] += lens[bucket.clone()].iter().sum::<usize>();
        (bucket, rank)
    };
    let buckets: Vec<_> = buckets(lens.iter().copied()).into_iter().map(assign).collect();
    // What MPI carries has to pass through the host anyway.
    let on_the_way = |job: &Job<'_>| {
        if job.device.is_host() || cfg!(feature = "nccl") { job.device } else { Device::CPU }
    };
    let staged: Vec<_> = jobs.iter().map(|job| Job { device: on_the_way(job), ..*job }).collect();
    let own: Vec<_> = buckets
        .iter()
        .filter(|(_, rank)| *rank == group.rank())
        .map(|(it, _)| &staged[it.clone()])
        .collect();

    thread::scope(|scope| {
        let (sender, ready) = mpsc::sync_channel(2);
        let read_own = move || {
            own.into_iter()
                .try_for_each(|it| sender.send(read_all(catalog, it, &Observer::default())).ok())
        };
        let mut outcome = heartbeat::spawn(scope, read_own).map(drop).map_err(Into::into);
        let (mut tensors, mut done, total) = (Vec::new(), 0, lens.iter().sum::<usize>() as u64);
        for (bucket, rank) in buckets {
            let staged = &staged[bucket.clone()];
            let buffers = outcome.and_then(|()| match rank == group.rank() {
                true => heartbeat::receive(&ready)
                    .unwrap_or_else(|| Err(err!(Other, "the reading thread has ended")))?
                    .into_iter()
                    .map(AnyTensor::into_buffer)
                    .collect(),
                false => allocate(staged, &lens[bucket.clone()]),
            });
            let mut buffers = group.agree(buffers)?;
            group.exchange(&mut buffers, Operation::Broadcast(rank))?;

            let filled = staged.iter().zip(buffers).map(|(job, it)| {
                AnyTensor::from_buffer(job.dtype, job.recipe.shape(), job.device, it)
            });
            let filled: Vec<_> = filled.collect();
            let moves: Vec<_> =
                filled.iter().zip(jobs[bucket.clone()].iter().map(|job| job.device)).collect();
            done += lens[bucket].iter().sum::<usize>() as u64;
            outcome = AnyTensor::relocate(&moves, &Observer::default()).and_then(|arrived| {
                tensors.extend(arrived);
                observer.report(done, total)
            });
        }
        group.agree(outcome).map(|()| tensors)
    })
}

fn allocate(jobs: &[Job<'_>], lens: &[usize]) -> Result<Vec<Buffer>> {
    let requests: Vec<_> = jobs
        .iter()
        .zip(lens)
        .map(|(job, &len)| Request { device: job.device, len, in_order: false })
        .collect();
    // The broadcast sets every byte.
    engine::produce(&requests, &Observer::default(), &|_: &[Piece], _: &mut [u8]| Ok(()))
}
