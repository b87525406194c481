//! How ranks learn of each other's errors, so that none waits for one that has given up.
//!
//! Every call starts with a vote, and has another after each step that may fail. All votes have one
//! form, so a rank that makes another call, or leaves, still meets the others in one.

use std::hash::{DefaultHasher, Hash, Hasher};

use mpi::collective::SystemOperation;
use mpi::request::{self, StaticScope};
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use super::Group;
use super::runtime::finish_later;
use crate::error::{Error, Result, bail, err, escaped};

/// What one rank says. A vote takes the highest of each number.
pub(super) type Ballot = [i64; 4];

/// What the ranks have said. Each rank is the lowest that said so.
struct Tally {
    departed: Option<usize>,
    failed: Option<usize>,
    is_unanimous: bool,
}

pub(super) fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Group {
    fn ballot(&self, departs: bool, fails: bool, hash: u64) -> Ballot {
        let mark = |is_so: bool| if is_so { (self.size() - self.rank()) as i64 } else { 0 };
        [mark(departs), mark(fails), hash as i64, !hash as i64]
    }

    fn vote(&self, fails: bool, hash: u64) -> Tally {
        let (ballot, mut highest) = (self.ballot(false, fails, hash), Ballot::default());
        // A blocking call would not match that of a rank that leaves.
        request::scope(|scope| {
            let max = SystemOperation::max();
            let mut vote = self.comm.immediate_all_reduce_into(scope, &ballot, &mut highest, max);
            // MPI's own wait would keep this core from the threads that the others are waiting for.
            while let Err(open) = vote.test() {
                vote = open;
                std::thread::yield_now();
            }
        });
        let rank = |mark: i64| (mark > 0).then(|| self.size() - mark as usize);
        Tally {
            departed: rank(highest[0]),
            failed: rank(highest[1]),
            is_unanimous: highest[2] == !highest[3],
        }
    }

    /// Votes, and does not wait: the others may be in a call of another group, or of the user's.
    pub(super) fn leave(&self) {
        if self.departed.get().is_none() {
            let [ballot, highest] = Box::leak(Box::new([self.ballot(true, false, 0); 2]));
            let max = SystemOperation::max();
            finish_later(self.comm.immediate_all_reduce_into(StaticScope, ballot, highest, max));
        }
    }

    /// This rank's `outcome` if all have succeeded, and else the error of the first that has not.
    pub(super) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.agree_on(outcome, 0).map(|(value, _)| value)
    }

    /// Also tells whether all have the same `hash`.
    fn agree_on<T>(&self, outcome: Result<T>, hash: u64) -> Result<(T, bool)> {
        let tally = self.departed.get().is_none().then(|| self.vote(outcome.is_err(), hash));
        self.departed.update(|known| known.or(tally.as_ref().and_then(|it| it.departed)));
        let (None, Some(Tally { failed, is_unanimous, .. })) = (self.departed.get(), tally) else {
            bail!(Cancelled, "rank {} has left the group", self.departed.get().unwrap_or(0));
        };
        let Some(failed) = failed else { return outcome.map(|value| (value, is_unanimous)) };

        let own = outcome.err().filter(|_| failed == self.rank());
        let bytes = self.share(failed, own.as_ref().map(Error::to_bytes).unwrap_or_default());
        let error = own.unwrap_or_else(|| Error::from_bytes(&bytes));
        Err(error.context(format_args!("rank {failed}")))
    }

    /// [`agree`](Self::agree), which also fails unless all make the same `call`, with the same lines.
    pub(super) fn agree_to<T>(&self, call: &str, outcome: Result<(T, Vec<String>)>) -> Result<T> {
        let hash = outcome.as_ref().map_or(0, |(_, lines)| hash_of((call, lines)));
        let ((value, mut lines), is_unanimous) = self.agree_on(outcome, hash)?;
        if is_unanimous {
            return Ok(value);
        }
        lines.insert(0, format!("a call of `{call}`"));
        lines.push("nothing more".into());
        let first = self.share(0, lines.join("\0").into_bytes());
        let first = String::from_utf8_lossy(&first);
        let difference = lines.iter().zip(first.split('\0')).find(|(own, first)| own != first);
        self.agree(difference.map_or(Ok(()), |(own, first)| {
            Err(err!(Mismatch, "it has {}, where rank 0 has {}", escaped(own), escaped(first)))
        }))?;
        bail!(Mismatch, "the ranks run different builds of the program")
    }

    /// `root`'s bytes, on every rank.
    pub(super) fn share(&self, root: usize, mut bytes: Vec<u8>) -> Vec<u8> {
        let (root, mut len) = (self.comm.process_at_rank(root as i32), bytes.len() as u64);
        root.broadcast_into(&mut len);
        bytes.resize(len as usize, 0);
        bytes.chunks_mut(1 << 30).for_each(|part| root.broadcast_into(part));
        bytes
    }

    /// For each of `flags`, of which all ranks have as many, whether any rank has set it.
    pub(super) fn any(&self, flags: impl Iterator<Item = bool>) -> Vec<bool> {
        let own: Vec<_> = flags.map(i32::from).collect();
        let mut highest = own.clone();
        self.comm.all_reduce_into(&own[..], &mut highest[..], SystemOperation::max());
        highest.into_iter().map(|flag| flag > 0).collect()
    }

    /// The `numbers` of all ranks, which have as many, one rank after another.
    pub(super) fn gather(&self, numbers: &[u64]) -> Vec<u64> {
        let mut all = vec![0; numbers.len() * self.size()];
        if !numbers.is_empty() {
            self.comm.all_gather_into(numbers, &mut all[..]);
        }
        all
    }
}
