//! Reading many tensors at once, as one batch of the engine.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use super::{BLOCK, Reader, Recipe, Session, expansion, tensors};
use crate::catalog::{Catalog, View};
use crate::device::Device;
use crate::dtype::{DType, byte_len};
use crate::engine::{self, Filler, Observer, Piece, Request, Slots};
use crate::error::Result;
use crate::memory::{Buffer, Tuning, grow_to, lock, zeroed_vec};
use crate::store::Input;
use crate::tensor::AnyTensor;
use crate::value::Plain;

/// Reads that keep a disk's queue full. Direct ones would too, but leave the next load cold as well.
const COLD_IN_FLIGHT: usize = 16;

/// One tensor to read.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    /// What an error calls it.
    pub key: &'a str,
    pub recipe: &'a Recipe,
    pub dtype: DType,
    pub device: Device,
}

impl Job<'_> {
    #[inline]
    pub fn byte_len(&self) -> Result<usize> {
        byte_len(self.dtype, self.recipe.shape()).map_err(|error| error.at(self.key))
    }

    /// The input that it starts in, and where.
    pub fn position(&self, catalog: &Catalog) -> (usize, u64) {
        let view = self.recipe.first_view();
        let blob = &catalog.blobs[view.blob];
        (blob.input, blob.start.saturating_add(view.offset))
    }
}

pub(crate) fn total_bytes(jobs: &[Job<'_>]) -> Result<u64> {
    jobs.iter().try_fold(0_u64, |sum, job| Ok(sum.saturating_add(job.byte_len()? as u64)))
}

/// Reads every job, or none, and gives the tensors in the order of the jobs.
pub(crate) fn read_all(
    catalog: &Catalog,
    jobs: &[Job<'_>],
    observer: &Observer,
) -> Result<Vec<AnyTensor>> {
    match catalog.holds_tensors() {
        true => tensors::read(catalog, jobs, observer),
        false => read_stored(catalog, jobs, observer),
    }
}

/// Fails where [`read_all`] would before it reads anything.
pub(crate) fn check_all(catalog: &Catalog, jobs: &[Job<'_>]) -> Result<()> {
    match catalog.holds_tensors() {
        true => tensors::check_filled(catalog, jobs),
        false => expansion::check(catalog, jobs),
    }
}

/// The one element of each tensor that has no axes, and the list of any other's. A tie is read once.
pub(crate) fn read_scalars(catalog: &Catalog, tensors: &[(&str, &Recipe)]) -> Result<Vec<Plain>> {
    let (mut jobs, mut job_of_view) = (Vec::new(), HashMap::new());
    let mut places = Vec::with_capacity(tensors.len());
    for &(key, recipe) in tensors {
        let place = match recipe {
            Recipe::View(view) => *job_of_view.entry(view).or_insert(jobs.len()),
            _ => jobs.len(),
        };
        if place == jobs.len() {
            jobs.push(Job { key, recipe, dtype: recipe.dtype(), device: Device::CPU });
        }
        places.push(place);
    }
    let read = read_all(catalog, &jobs, &Observer::default())?;
    let value = |job: usize| {
        let (dtype, bytes) = (read[job].dtype(), read[job].to_bytes()?);
        let element = |bytes| Plain::from_element(dtype, bytes);
        match read[job].shape() {
            [] => element(&bytes),
            _ => bytes.chunks(dtype.size()).map(element).collect::<Result<_>>().map(Plain::Seq),
        }
    };
    places.into_iter().map(value).collect()
}

/// Reads each job into the target of its length and memory, as [`engine::refill`] does.
pub(crate) fn read_into(
    catalog: &Catalog,
    jobs: &[Job<'_>],
    targets: &mut Vec<Buffer>,
    observer: &Observer,
) -> Result<()> {
    match catalog.holds_tensors() {
        true => tensors::read_into(catalog, jobs, targets, observer),
        false => refill_stored(catalog, jobs, targets, observer),
    }
}

pub(super) fn refill_stored(
    catalog: &Catalog,
    jobs: &[Job<'_>],
    targets: &mut Vec<Buffer>,
    observer: &Observer,
) -> Result<()> {
    let order: Vec<_> = (0..jobs.len()).collect();
    run(catalog, jobs, &order, |batch| engine::refill(targets, batch.requests, observer, batch))
}

pub(super) fn read_stored(
    catalog: &Catalog,
    jobs: &[Job<'_>],
    observer: &Observer,
) -> Result<Vec<AnyTensor>> {
    // Memory is laid out in the order of the file, so that neighbours share a read, and a cold
    // disk is read from front to back.
    let position = |&n: &usize| jobs[n].position(catalog);
    let mut order: Vec<_> = (0..jobs.len()).collect();
    if !order.is_sorted_by_key(position) {
        order.sort_by_cached_key(position);
    }

    let made =
        run(catalog, jobs, &order, |batch| engine::produce(batch.requests, observer, batch))?;
    let mut buffers = vec![None; jobs.len()];
    order.iter().zip(made).for_each(|(&n, buffer)| buffers[n] = Some(buffer));

    let mut tensors = Vec::with_capacity(jobs.len());
    tensors.extend(jobs.iter().zip(buffers.into_iter().flatten()).map(|(job, buffer)| {
        AnyTensor::from_buffer(job.dtype, job.recipe.shape(), job.device, buffer)
    }));
    Ok(tensors)
}

/// Has `fill` read the jobs, which are its items in that `order`, and verifies what it read.
fn run<T>(
    catalog: &Catalog,
    jobs: &[Job<'_>],
    order: &[usize],
    fill: impl FnOnce(&Batch<'_>) -> Result<T>,
) -> Result<T> {
    let session = Session::batched(catalog, jobs)?;
    let mut requests = Vec::with_capacity(jobs.len());
    for job in order.iter().map(|&n| &jobs[n]) {
        let in_order = session.needs_order(job.recipe);
        let (device, len) = (job.device, job.byte_len()?);
        engine::check_size(device, len).map_err(|error| error.at(job.key))?;
        requests.push(Request { device, len, in_order });
    }
    let (unfinished, scratches) = Default::default();
    let in_flight =
        catalog.inputs.iter().filter_map(Input::requests_in_flight).min().map(Slots::new);
    let batch =
        Batch { session, in_flight, jobs, order, requests: &requests, unfinished, scratches };
    let filled = fill(&batch)?;
    batch.session.verify_partly_read(jobs).map(|()| filled)
}

struct Batch<'a> {
    session: Session<'a>,
    /// How many requests to make at once, if the inputs are remote.
    in_flight: Option<Slots>,
    jobs: &'a [Job<'a>],
    /// The job of each item.
    order: &'a [usize],
    requests: &'a [Request],
    /// The readers of `in_order` items between two of their pieces: about one for each thread.
    unfinished: Mutex<HashMap<usize, Reader<'a>>>,
    scratches: Mutex<Vec<Vec<u8>>>,
}

/// Where the bytes of a piece of a dense, stored view lie.
struct Extent<'a> {
    view: &'a View,
    input: usize,
    range: Range<u64>,
}

impl Filler for Batch<'_> {
    fn fill(&self, pieces: &[Piece], out: &mut [u8], _pinned: bool) -> Result<()> {
        let Some(slots) = &self.in_flight else { return self.fill_in_turn(pieces, out) };
        let runs = self.runs(pieces);
        if runs.len() <= 1 {
            return slots.with_one(|| self.fill_in_turn(pieces, out));
        }
        // A model's small tensors share a chunk and lie far apart, so each takes a request.
        let out = Mutex::new(out);
        engine::run_jobs(runs, slots.count, |run, _| {
            let packed = Piece::back_to_back(run.iter().copied());
            let mut bytes = zeroed_vec(Piece::end_of(&packed))?;
            slots.with_one(|| self.fill_in_turn(&packed, &mut bytes))?;
            let mut out = lock(&out);
            for (to, from) in run.iter().zip(packed) {
                out[to.at..][..to.len].copy_from_slice(&bytes[from.at..][..to.len]);
            }
            Ok(())
        })
    }

    fn least_piece(&self, item: usize) -> usize {
        let Job { recipe, dtype, .. } = self.jobs[self.order[item]];
        match recipe {
            _ if recipe.is_best_read_whole(dtype) => usize::MAX,
            Recipe::View(view) if view.is_verbatim(dtype) => {
                self.session.catalog.input_of(view).request_bytes() / BLOCK * BLOCK
            }
            _ => 0,
        }
    }

    fn threads(&self) -> Option<usize> {
        let remote = self.in_flight.as_ref().map(|slots| slots.count);
        remote.or_else(|| self.is_cold().then(|| Tuning::current().at_most(COLD_IN_FLIGHT)))
    }
}

impl<'a> Batch<'a> {
    fn job(&self, piece: &Piece) -> &'a Job<'a> {
        &self.jobs[self.order[piece.item]]
    }

    /// Whether it is large, and its middle has to come from a disk.
    fn is_cold(&self) -> bool {
        let is_large = self.requests.iter().map(|it| it.len as u64).sum::<u64>() >= 32 << 20;
        is_large && {
            let middle = &self.jobs[self.order[self.order.len() / 2]];
            let (input, offset) = middle.position(self.session.catalog);
            self.session.catalog.inputs[input].waits_for_disk(offset)
        }
    }

    /// The pieces that each request gets.
    fn runs<'p>(&self, mut pieces: &'p [Piece]) -> Vec<&'p [Piece]> {
        let mut run = Vec::new();
        let next = || {
            self.find_neighbours(pieces, &mut run);
            pieces.split_off(..run.len().max(1))
        };
        std::iter::from_fn(next).collect()
    }

    fn fill_in_turn(&self, mut pieces: &[Piece], out: &mut [u8]) -> Result<()> {
        let mut scratch = lock(&self.scratches).pop().unwrap_or_default();
        let mut run = Vec::new();
        while let Some(first) = pieces.first() {
            self.find_neighbours(pieces, &mut run);
            if run.len() > 1 {
                self.read_neighbours(pieces, &run, out, &mut scratch)?;
            } else {
                let out = &mut out[first.at..][..first.len];
                self.read_alone(first, out, &mut scratch)?;
            }
            pieces = &pieces[run.len().max(1)..];
        }
        lock(&self.scratches).push(scratch);
        Ok(())
    }

    fn read_alone(&self, piece: &Piece, out: &mut [u8], scratch: &mut Vec<u8>) -> Result<()> {
        let (job, request) = (self.job(piece), &self.requests[piece.item]);
        let earlier = request.in_order.then(|| lock(&self.unfinished).remove(&piece.item));
        let mut reader =
            earlier.flatten().unwrap_or_else(|| Reader::new(&self.session, job.recipe, job.dtype));
        reader.read(piece.offset, out, scratch).map_err(|error| error.at(job.key))?;
        if request.in_order && piece.offset + piece.len < request.len {
            lock(&self.unfinished).insert(piece.item, reader);
        }
        Ok(())
    }

    fn extent(&self, piece: &Piece) -> Option<Extent<'a>> {
        let job = self.job(piece);
        let Recipe::View(view) = job.recipe else { return None };
        let blob = &self.session.catalog.blobs[view.blob];
        let stored = |bytes: usize| job.dtype.block().rescale(bytes, view.dtype.block()) as u64;
        (view.strides.is_none() && blob.is_plain() && piece.len > 0).then(|| {
            let start = blob.start + view.offset + stored(piece.offset);
            Extent { view, input: blob.input, range: start..start + stored(piece.len) }
        })
    }

    /// Sets `run` to the extents of as many leading pieces as one request can get.
    fn find_neighbours(&self, pieces: &[Piece], run: &mut Vec<Extent<'a>>) {
        run.clear();
        let mut extents = pieces.iter().map_while(|piece| self.extent(piece)).peekable();
        let Some(&Extent { input, range: Range { start, .. }, .. }) = extents.peek() else {
            return;
        };
        let file = &self.session.catalog.inputs[input];
        let (most, gap, mut end) = (file.request_bytes() as u64, file.gap_bytes(), start);
        run.extend(extents.take_while(|next| {
            let follows = next.range.start.checked_sub(end).is_some_and(|between| between <= gap);
            end = next.range.end;
            next.input == input && follows && end - start <= most
        }));
    }

    /// Fills the pieces that `run` stands for with one read: straight into `out` if they lie there
    /// as they do in the file, and through `scratch` if not.
    fn read_neighbours(
        &self,
        pieces: &[Piece],
        run: &[Extent<'_>],
        out: &mut [u8],
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let catalog = self.session.catalog;
        let (input, start, at) = (&catalog.inputs[run[0].input], run[0].range.start, pieces[0].at);
        let len = (run[run.len() - 1].range.end - start) as usize;
        let mut end = 0;
        let direct = pieces.iter().zip(run).all(|(piece, extent)| {
            let follows = piece.at == at + end && extent.range.start == start + end as u64;
            end += piece.len;
            follows && extent.view.is_verbatim(self.job(piece).dtype)
        });
        input
            .read_at(start, if direct { &mut out[at..][..len] } else { grow_to(scratch, len)? })?;

        for (piece, Extent { view, range, .. }) in pieces.iter().zip(run) {
            let (job, out) = (self.job(piece), &mut out[piece.at..][..piece.len]);
            let offset = range.start - catalog.blobs[view.blob].start;
            let done = if direct {
                self.session.note(view.blob, offset, out)
            } else {
                let stored = &mut scratch[(range.start - start) as usize..(range.end - start) as _];
                (self.session.note(view.blob, offset, stored))
                    .and_then(|()| view.decode(input, (stored, 0), job.dtype, out))
            };
            done.map_err(|error| error.at(job.key))?;
        }
        Ok(())
    }
}
