//! A load that fails or is cancelled changes nothing.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use paramtree::{Checkpoint, Device, DeviceResident, ErrorKind, Load, Result, Tensor};

use crate::common::*;

/// A model of 1 MiB on a device that no other test uses, and a file of zeros that fits it.
fn model_on(device: &str) -> Result<(Vec<Tensor>, Device, File)> {
    let mut model = vec![Tensor::from(counting(1, &[256, 256])); 4];
    model.to_device(device)?;
    Ok((model, device.parse()?, File::sparse(4, 256, 256)))
}

#[test]
fn progress_rises_to_the_total() -> Result<()> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (file, record) = (File::sparse(3, 2048, 2048), seen.clone());
    vec![Tensor::<f32>::default(); 3].load(Load::new(&file).progress(move |progress| {
        record.lock().unwrap().push((progress.done(), progress.total()));
        ControlFlow::Continue(())
    }))?;
    let seen = seen.lock().unwrap();
    assert!(seen.is_sorted(), "{seen:?}");
    assert_eq!(seen.last(), Some(&(48 << 20, 48 << 20)));
    Ok(())
}

#[test]
fn a_cancelled_load_changes_nothing_and_keeps_no_memory() -> Result<()> {
    let (mut model, device, file) = model_on("native:21")?;
    let before = (contents(&model), device.allocated_bytes());
    failure(
        ErrorKind::Cancelled,
        model.load(Load::new(&file).progress(|_| ControlFlow::Break(()))),
    );
    assert!((contents(&model), device.allocated_bytes()) == before);
    Ok(())
}

#[test]
fn only_a_load_in_place_fits_where_two_copies_do_not() -> Result<()> {
    let (mut model, device, file) = model_on("native:22")?;
    device.set_memory_limit(Some(3 << 19));
    let before = contents(&model);
    assert_says(&failure(ErrorKind::OutOfMemory, model.load(&file)), &["native:22"]);
    assert!(contents(&model) == before);

    model.load(Load::new(&file).in_place())?;
    assert_eq!((model[3].view()?.sum(), model.device()), (0.0, device));
    Ok(())
}

#[test]
fn a_load_in_place_checks_first_and_never_leaves_stale_data() -> Result<()> {
    let (mut model, _, file) = model_on("native:23")?;
    let (load, before) = (Load::new(&file).in_place(), contents(&model));
    failure(ErrorKind::Mismatch, model.load(load.clone().ignore("3")));
    assert!(contents(&model) == before);

    failure(ErrorKind::Cancelled, model.load(load.clone().progress(|_| ControlFlow::Break(()))));
    assert!(contents(&model) == before);

    let once_begun = load.progress(|at| match at.done() {
        0 => ControlFlow::Continue(()),
        _ => ControlFlow::Break(()),
    });
    failure(ErrorKind::Cancelled, model.load(once_begun));
    assert!(model.iter().all(|leaf| leaf.is_lazy() && leaf.shape() == [256, 256]));
    Ok(())
}

#[test]
fn loading_through_a_shared_reference_changes_nothing() -> Result<()> {
    let mut model = (Linear::lazy(2, 3), Arc::new(Linear::lazy(2, 3)));
    assert_says(&failure(ErrorKind::InvalidTree, model.load(linears(["0.", "1."]))), &["`1`"]);
    assert!(model.0.weight.is_lazy());
    Ok(())
}

#[test]
fn a_load_in_place_past_the_limit_changes_nothing() -> Result<()> {
    let (mut model, _, file) = model_on("cpu")?;
    let (load, before) =
        (Load::new(Checkpoint::options().limit(1000).open(&file)?), contents(&model));
    failure(ErrorKind::Limit, model.load(load.in_place()));
    assert!(contents(&model) == before);
    Ok(())
}
