//! Seeds and initialisers.

#[path = "../support/gpu.rs"]
mod gpu;

mod distributions;
mod seeds;
mod trees;

use std::sync::{Mutex, MutexGuard, PoisonError};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Seeds every device, and keeps other tests from seeding or drawing while the guard lives.
fn seeded(seed: u64) -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    paramtree::manual_seed_all(seed);
    turn
}
