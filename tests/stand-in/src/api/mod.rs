//! The exported functions. Each checks its arguments and hands over to the [`Driver`].

mod control;
mod device;
mod graph;
mod memory;
mod nccl;
mod stream;

use std::mem::MaybeUninit;
use std::sync::{LazyLock, Mutex, MutexGuard};

use crate::driver::Driver;
use crate::status::{Outcome, Status};

/// A pointer through which a call gives a result. It may be null.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn put<T>(out: Out<'_, T>, value: T) -> Outcome {
    out.ok_or(Status::InvalidValue)?.write(value);
    Ok(())
}

fn driver(call: &'static str) -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| Mutex::new(Driver::new()));
    let mut driver = DRIVER.lock().expect("a panic in an exported function aborts");
    driver.ledger.call = call;
    driver
}

/// Serves a call that works before `cuInit`.
fn serve_early(call: &'static str, body: impl FnOnce(&mut Driver) -> Outcome) -> Status {
    let mut driver = driver(call);
    driver.ledger.count.calls += 1;
    body(&mut driver).err().unwrap_or(Status::Success)
}

fn serve(call: &'static str, body: impl FnOnce(&mut Driver) -> Outcome) -> Status {
    serve_early(call, |driver| {
        if !driver.started {
            Err(driver.ledger.refuse(Status::NotInitialized, "cuInit was not called"))
        } else if driver.config.cards.is_empty() {
            Err(Status::NotInitialized)
        } else {
            driver.check_captures().and_then(|()| body(driver))
        }
    })
}
