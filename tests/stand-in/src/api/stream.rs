//! Streams and events.

use super::{Out, put, serve};
use crate::driver::Handle;
use crate::status::{Status, require};

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: Out<Handle>, flags: u32) -> Status {
    serve("cuStreamCreate", |driver| {
        require(flags <= 1)?;
        put(out, driver.create_stream(flags == 0)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    serve("cuStreamDestroy", |driver| driver.destroy_stream(stream))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    serve("cuStreamSynchronize", |driver| {
        driver.ledger.count.syncs += 1;
        driver.lane(stream).map(|lane| driver.finish_stream(lane))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Status {
    serve("cuStreamWaitEvent", |driver| {
        require(flags == 0)?;
        let lane = driver.lane(stream)?;
        driver.make_wait(lane, event)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<Handle>, flags: u32) -> Status {
    serve("cuEventCreate", |driver| {
        require(flags < 8)?;
        put(out, driver.create_event()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    serve("cuEventDestroy", |driver| driver.destroy_event(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    serve("cuEventRecord", |driver| {
        driver.ledger.count.event_records += 1;
        driver.lane(stream).and_then(|lane| driver.record(event, lane))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    serve("cuEventSynchronize", |driver| {
        driver.ledger.count.syncs += 1;
        driver.finish_event(event)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    serve("cuEventQuery", |driver| driver.poll_event(event))
}
