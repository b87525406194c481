//! The work that the host has not seen finish, as a graph.
//!
//! Each job points at the jobs that it must follow. Two jobs race if they touch the same bytes, one
//! writes, and no path joins them. That is a fact about the graph, so no report depends on luck.

use std::collections::{BTreeMap, BTreeSet};

/// A job's number. A job follows only jobs with lower numbers.
type Ticket = u64;

/// A moment: the one at which all of these jobs are done. A stream's end is one, and so is an event.
///
/// It also has the time at which that would be, in milliseconds. Only kernels take any.
#[derive(Clone, Default)]
pub struct Moment(BTreeSet<Ticket>, pub u64);

/// Bytes of one device or pinned allocation.
#[derive(Clone, Copy)]
pub struct Span {
    /// The address of the allocation.
    pub block: u64,
    pub offset: usize,
    pub len: usize,
}

impl Span {
    pub fn overlaps(self, other: Self) -> bool {
        self.block == other.block
            && self.offset < other.offset + other.len
            && other.offset < self.offset + self.len
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
}

pub struct Job<W> {
    /// The driver call that queued it.
    pub call: &'static str,
    pub touches: Vec<(Span, Access)>,
    pub work: W,
}

pub struct Schedule<W> {
    issued: Ticket,
    jobs: BTreeMap<Ticket, (Moment, Job<W>)>,
    /// What the jobs touch, by allocation.
    touched: BTreeMap<(u64, Ticket, Access), Span>,
}

impl<W> Schedule<W> {
    pub fn new() -> Self {
        Self { issued: 0, jobs: BTreeMap::new(), touched: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn has_passed(&self, moment: &Moment) -> bool {
        !moment.0.iter().any(|ticket| self.jobs.contains_key(ticket))
    }

    /// Delays `moment` until `other` too has passed.
    pub fn join(&self, moment: &mut Moment, other: &Moment) {
        moment.0.extend(&other.0);
        moment.1 = moment.1.max(other.1);
        moment.0.retain(|ticket| self.jobs.contains_key(ticket));
    }

    /// Queues a job at `end`, which moves behind it. Returns the call that it races with, if any.
    pub fn push(&mut self, end: &mut Moment, job: Job<W>) -> Option<&'static str> {
        let rivals = job.touches.iter().flat_map(|&(span, access)| self.rivals(span, access).0);
        let rivals: BTreeSet<_> = rivals.collect();
        let race = rivals.first().and_then(|&oldest| {
            let ordered = self.leading_to(end, oldest);
            rivals.difference(&ordered).next().map(|ticket| self.jobs[ticket].1.call)
        });

        self.issued += 1;
        for &(span, access) in &job.touches {
            self.touched.insert((span.block, self.issued, access), span);
        }
        let after = std::mem::replace(end, Moment([self.issued].into(), end.1));
        self.jobs.insert(self.issued, (after, job));
        race
    }

    /// The moment from which `span` is free for such an access.
    pub fn rivals(&self, span: Span, access: Access) -> Moment {
        let block = (span.block, 0, Access::Read)..(span.block + 1, 0, Access::Read);
        let rivals = self.touched.range(block).filter(|&(&(.., theirs), &other)| {
            access.max(theirs) == Access::Write && span.overlaps(other)
        });
        Moment(rivals.map(|(&(_, ticket, _), _)| ticket).collect(), 0)
    }

    /// The jobs that `moment` names directly.
    pub fn jobs_at<'a>(&'a self, moment: &'a Moment) -> impl Iterator<Item = &'a Job<W>> {
        moment.0.iter().filter_map(|ticket| Some(&self.jobs.get(ticket)?.1))
    }

    /// Removes the jobs that `moment` waits for, and no others, in an order in which they can run.
    pub fn take_until(&mut self, moment: &Moment) -> Vec<Job<W>> {
        let mut due = Vec::new();
        for ticket in self.leading_to(moment, 0) {
            let (_, job) = self.jobs.remove(&ticket).expect("only pending jobs lead anywhere");
            for &(span, access) in &job.touches {
                self.touched.remove(&(span.block, ticket, access));
            }
            due.push(job);
        }
        due
    }

    /// The jobs from `oldest` on that `moment` waits for, directly or not.
    fn leading_to(&self, moment: &Moment, oldest: Ticket) -> BTreeSet<Ticket> {
        let mut found = BTreeSet::new();
        let mut open: Vec<_> = moment.0.range(oldest..).collect();
        while let Some(ticket) = open.pop() {
            if let Some((after, _)) = self.jobs.get(ticket)
                && found.insert(*ticket)
            {
                open.extend(after.0.range(oldest..));
            }
        }
        found
    }
}
