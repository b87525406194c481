//! A backend that fails, panics or lies cannot damage a tree.

use std::fs;

use paramtree::ndarray::array;
use paramtree::{Device, DeviceResident, ErrorKind, Tensor};

use crate::card::{self, Call, Fault};
use crate::machine::on;
use crate::model::{Net, assert_intact};

#[test]
fn an_error_or_a_panic_at_any_call_undoes_the_move() {
    on("npu:0", |from| {
        for call in [Call::Allocate, Call::Read, Call::Write, Call::Synchronize] {
            for fault in [Fault::Error, Fault::Panic] {
                for healthy in 0.. {
                    let (mut net, blocks) = (Net::on(from)?, card::live_blocks());
                    let (error, fired) =
                        card::failing(call, fault, healthy, || net.to_device("npu:1").err());
                    if !fired {
                        assert!(healthy > 0 && error.is_none(), "{call:?}: {error:?}");
                        break;
                    }
                    let error = error.unwrap();
                    assert_eq!(error.kind(), ErrorKind::Driver);
                    let text = error.to_string();
                    assert!(text.contains("npu:") && text.contains("on fire"), "{text}");
                    assert_eq!(card::live_blocks(), blocks);
                    assert_intact(&net, from);
                }
            }
        }
        Ok(())
    });
}

#[test]
fn a_panic_in_a_free_does_not_stop_a_commit_half_way() {
    on("npu:0", |device| {
        let mut net = Net::on(device)?;
        let (moved, fired) = card::failing(Call::Free, Fault::Panic, 0, || net.to_cpu().map(drop));
        assert!(fired && moved.is_ok());
        assert_intact(&net, Device::CPU);
        Ok(())
    });
}

#[test]
fn a_panic_while_lending_is_an_error() {
    on("npu:0", |device| {
        let mut net = Net::on(device)?;
        let lend = || net.bias.backend_memory_mut::<card::Block>().map(drop);
        let (lent, _) = card::failing(Call::IsWrittenWhole, Fault::Panic, 0, lend);
        assert_eq!(lent.unwrap_err().kind(), ErrorKind::Driver);
        assert_intact(&net, device);
        Ok(())
    });
}

#[test]
fn a_panic_during_a_save_leaves_the_earlier_file() {
    on("npu:0", |device| {
        let folder = tempfile::tempdir()?;
        let (path, net) = (folder.path().join("net.safetensors"), Net::on(device)?);
        vec![Tensor::from(array![1_u8])].save(&path)?;
        let earlier = fs::read(&path)?;
        let (saved, _) = card::failing(Call::Read, Fault::Panic, 0, || net.save(&path));
        assert_eq!(saved.unwrap_err().kind(), ErrorKind::Driver);
        assert_eq!(fs::read(&path)?, earlier);
        Ok(())
    });
}

#[test]
fn a_read_that_writes_nothing_exposes_no_old_memory() {
    on("npu:0", |device| {
        let net = Net::on(device)?;
        let (bias, _) = card::failing(Call::Read, Fault::Skip, 0, || net.bias.to_array());
        assert_eq!(bias?, array![0.0, 0.0, 0.0]);
        Ok(())
    });
}

#[test]
fn garbage_never_becomes_an_invalid_bool() {
    on("npu:0", |device| {
        let mut mask = vec![Tensor::from(array![false, false])];
        card::failing(Call::Write, Fault::Skip, 0, || mask.to_device(device).map(drop)).0?;
        assert_eq!(mask[0].to_bytes()?, [1, 1]);
        assert_eq!(mask[0].to_array()?.mapv(u8::from), array![1, 1]);

        let folder = tempfile::tempdir()?;
        let path = folder.path().join("mask.safetensors");
        mask.save(&path)?;
        assert!(fs::read(&path)?.ends_with(&[1, 1]));
        assert_eq!(mask.to_cpu()?[0].view()?.mapv(u8::from), array![1, 1]);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn garbage_never_reaches_cudarc_as_a_bool() {
    on("npu:0", |device| {
        let stream = paramtree::cudarc::driver::CudaContext::new(0)?.default_stream();
        let mut mask = Tensor::from(array![false, false]);
        card::failing(Call::Write, Fault::Skip, 0, || mask.to_device(device).map(drop)).0?;
        // A write to a clone gives it memory of its own, which must be mended too.
        let mut clone = mask.clone();
        clone.backend_memory_mut::<card::Block>()?.memory().0.lock().unwrap().fill(2);
        for tensor in [mask, clone] {
            let flags = stream.clone_dtoh(&tensor.copy_to("cuda:0")?.cuda(&stream)?)?;
            assert_eq!(flags.into_iter().map(u8::from).collect::<Vec<_>>(), [1, 1]);
        }
        Ok(())
    });
}
