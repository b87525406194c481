//! The memory that opening a checkpoint may take.

use std::cell::Cell;

use crate::error::{Bytes, Result, bail};
use crate::limits;

/// Counts what the readers build against [`limits::OPENING`].
///
/// Compression, a pickle's shared references, values stored as text and shards each multiply what a
/// byte can ask for. One account for all of them keeps those factors from multiplying each other.
/// Nothing is given back, so it bounds the time too.
#[derive(Default)]
pub(super) struct Budget {
    stored: Cell<u64>,
    spent: Cell<u64>,
    /// No limit on opening is lower than this.
    pub user_limit: Option<u64>,
}

impl Budget {
    pub fn new(user_limit: Option<u64>) -> Self {
        Self { user_limit, ..Self::default() }
    }

    /// A limit on bytes, or the user's if that is higher.
    pub fn raised(&self, limit: u64) -> u64 {
        limit.max(self.user_limit.unwrap_or(0))
    }

    /// Raises the limit for one more file, of `len` bytes.
    pub fn add_file(&self, len: u64) {
        self.stored.update(|stored| stored.saturating_add(len.min(limits::HEADER_BYTES)));
    }

    /// Counts `bytes` that are about to be allocated, and fails if they pass the limit.
    pub fn spend(&self, bytes: u64) -> Result<()> {
        self.charge(bytes);
        self.check()
    }

    /// Counts `bytes` for a caller that cannot fail. A [`check`](Self::check) must follow.
    pub fn charge(&self, bytes: u64) {
        self.spent.update(|spent| spent.saturating_add(bytes));
    }

    pub fn check(&self) -> Result<()> {
        if self.spent.get() > self.limit() {
            let (stored, limit) = (Bytes(self.stored.get()), Bytes(self.limit()));
            bail!(
                Limit,
                "what is not tensor data unfolds past {limit}, the limit for {stored}; {}",
                limits::HOW_TO_RAISE
            );
        }
        Ok(())
    }

    pub fn left(&self) -> u64 {
        self.limit().saturating_sub(self.spent.get())
    }

    fn limit(&self) -> u64 {
        self.raised(limits::OPENING.at(self.stored.get()))
    }
}
