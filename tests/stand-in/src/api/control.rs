//! The two functions that a real driver lacks.

use std::ffi::{CStr, c_char, c_long};

use super::driver;
use crate::ledger::Fault;

/// # Safety
/// `kind` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn strict_fail_nth(kind: *const c_char, nth: c_long) {
    let ledger = &mut driver("strict_fail_nth").ledger;
    // SAFETY: the caller promises it.
    let kind = unsafe { CStr::from_ptr(kind) };
    let fault = match kind.to_bytes() {
        b"alloc" => Fault::Alloc,
        b"host_alloc" => Fault::HostAlloc,
        b"copy" => Fault::Copy,
        _ => return ledger.violation(format_args!("{kind:?} is no kind of fault")),
    };
    ledger.arm(fault, nth.try_into().unwrap_or(0));
}

/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn strict_counter(name: *const c_char) -> c_long {
    // SAFETY: the caller promises it.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let mut driver = driver("strict_counter");
    let count =
        if name == "clock_ms" { Some(*driver.clock()) } else { driver.ledger.count.get(&name) };
    count.map_or(-1, |count| count as c_long)
}
