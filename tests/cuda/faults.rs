//! Whichever driver call fails, the tree stays as it was and nothing leaks.

use paramtree::{DeviceResident, ErrorKind, Result, Tuning};

use crate::gpu::{Fault, Gpu, Outcome, Setup};
use crate::model::{Bits, MIB, Net, device};
use crate::work::{LEN, on_gpu, streams};

/// Fails the first such call in `change`, then the second, and so on until none is left to fail.
/// Returns how many of the attempts gave an error.
pub fn fail_each(
    gpu: &Gpu,
    fault: Fault,
    net: &mut Net,
    change: impl Fn(&mut Net) -> Result<()>,
) -> Outcome<u32> {
    let state = |net: &Net| -> Outcome<_> {
        device("cuda:0").release_memory()?;
        let held = ["cuda:0", "cuda:1", "pinned"].map(|name| device(name).allocated_bytes());
        Ok((net.devices()?, net.step, Bits::of(net)?, held, gpu.counter("live_device_bytes")))
    };
    let before = state(net)?;
    let mut errors = 0;
    for nth in 1.. {
        if fault == Fault::HostAlloc {
            shrink_the_ring()?;
        }
        let mut attempt = Net::deep_clone(net)?;
        match gpu.failing(fault, nth, || change(&mut attempt)) {
            (result, false) => {
                *net = result.map(|()| attempt)?;
                break;
            }
            (Err(error), true) => {
                let kind =
                    if fault == Fault::Copy { ErrorKind::Driver } else { ErrorKind::OutOfMemory };
                assert_eq!(error.kind(), kind, "{error}");
                let names = if fault == Fault::HostAlloc { "pin" } else { "cuda:" };
                assert!(error.to_string().contains(names), "{error}");
                assert_eq!(state(&attempt)?, before, "after {fault:?} number {nth}");
                errors += 1;
            }
            (Ok(()), true) => panic!("the failure of {fault:?} number {nth} went unreported"),
        }
    }
    Ok(errors)
}

/// Leaves one buffer, of a size that does not suit the next transfer, so that has to pin its own.
fn shrink_the_ring() -> Outcome {
    Tuning::new().chunk_bytes(MIB).ring_buffers(1).apply();
    on_gpu(1)?;
    Tuning::new().threads(2).apply();
    Ok(device("pinned").release_memory()?)
}

/// Fails each call of a move, and checks that there were at least so many to fail.
fn fail_moves(setup: Setup, from: &str, to: &str, at_least: [u32; 3]) {
    setup.strict().alone().run(|gpu| {
        // Gets the test of a link out of the way, which would shift the numbers.
        on_gpu(1)?.to_device(from)?.to_device(to)?;
        for (fault, at_least) in Fault::ALL.into_iter().zip(at_least) {
            let mut net = Net::on(from, 1)?;
            let errors = fail_each(gpu, fault, &mut net, |net| net.to_device(to).map(drop))?;
            assert!(errors >= at_least, "only {errors} of {fault:?}");
            assert_eq!(
                (net.devices()?, Bits::of(&net)?),
                (vec![device(to)], Bits::of(&Net::new(1)?)?)
            );
        }
        Ok(())
    });
}

#[test]
fn a_failed_upload_changes_nothing() {
    fail_moves(Setup::new(), "cpu", "cuda:0", [3, 1, 5]);
    fail_moves(Setup::new().no_pools(), "cpu", "cuda:0", [3, 1, 5]);
}

#[test]
fn a_failed_download_changes_nothing() {
    fail_moves(Setup::new(), "cuda:0", "cpu", [0, 1, 5]);
}

#[test]
fn a_failed_upload_from_pinned_memory_changes_nothing() {
    fail_moves(Setup::new(), "pinned", "cuda:0", [3, 0, 5]);
}

#[test]
fn a_failed_download_to_pinned_memory_changes_nothing() {
    fail_moves(Setup::new(), "cuda:0", "pinned", [0, 3, 5]);
}

#[test]
fn a_failed_move_between_gpus_changes_nothing() {
    fail_moves(Setup::new().gpus(2), "cuda:0", "cuda:1", [3, 0, 5]);
    fail_moves(Setup::new().no_peer(), "cuda:0", "cuda:1", [3, 1, 10]);
}

#[test]
fn a_failed_test_of_a_link_is_tried_again() {
    Setup::new().gpus(2).strict().alone().run(|gpu| {
        let tensor = on_gpu(1)?;
        for nth in 1..=2 {
            let (moved, fired) = gpu.failing(Fault::Alloc, nth, || tensor.copy_to("cuda:1"));
            assert_eq!(
                (moved?.to_bytes()?, fired),
                (vec![1; LEN], true),
                "the ring is a way round"
            );
        }
        for nth in 1..=3 {
            let (moved, _) = gpu.failing(Fault::Copy, nth, || tensor.copy_to("cuda:1"));
            assert_eq!(moved.unwrap_err().kind(), ErrorKind::Driver);
        }
        tensor.copy_to("cuda:1")?;
        let (moved, counts) = gpu.counting(|| tensor.copy_to("cuda:1"));
        assert_eq!((moved?.to_bytes()?, counts.copies()), (vec![1; LEN], 1));
        Ok(())
    });
}

#[test]
fn a_failed_copy_on_write_leaves_both_clones_whole() {
    Setup::new().strict().run(|gpu| {
        let ([stream], original) = (streams()?, on_gpu(1)?);
        let mut clone = original.clone();
        for fault in [Fault::Alloc, Fault::Copy] {
            let (guard, fired) = gpu.failing(fault, 1, || clone.cuda_mut(&stream).map(drop));
            assert!(fired && guard.is_err());
            assert_eq!([original.to_bytes()?, clone.to_bytes()?], [[1; LEN]; 2]);
        }
        Ok(())
    });
}
