//! Saves that run while the model changes.

use std::ops::ControlFlow::Continue;
use std::path::Path;
use std::sync::mpsc;

use paramtree::{DeviceResident, ErrorKind, Save, Tensor};
use tempfile::tempdir;

use crate::common::*;

/// A save that writes nothing until the sender is dropped.
pub fn held(path: &Path) -> (Save, mpsc::Sender<()>) {
    let (sender, receiver) = mpsc::channel();
    let save = Save::new(path).progress(move |_| {
        receiver.recv().unwrap_err();
        Continue(())
    });
    (save, sender)
}

#[test]
fn the_file_gets_the_model_as_it_was() -> Outcome {
    let (folder, mut model) = (tempdir()?, Model::at(1));
    let (save, hold) = held(folder.path());
    let saving = model.save_in_background(save)?;

    model.step = 2;
    model.layers[0].view_mut()?.fill(2.0);
    drop(model);
    let finished_early = saving.is_finished();
    drop(hold);
    saving.wait()?;
    assert!(!finished_early);
    assert_eq!(step_at(&folder), 1);
    Ok(())
}

#[test]
fn the_snapshot_copies_no_tensor_and_is_given_back() -> Outcome {
    let (folder, mut model) = (tempdir()?, Model::at(1));
    let device: paramtree::Device = "native:41".parse()?;
    model.to_device(device)?;
    let (allocated, address) = (device.allocated_bytes(), model.layers[0].view()?.as_ptr());

    let (save, hold) = held(folder.path());
    let saving = model.save_in_background(save)?;
    let meanwhile = device.allocated_bytes();
    drop(hold);
    saving.wait()?;
    assert_eq!(meanwhile, allocated);
    assert_eq!(model.layers[0].view_mut()?.as_ptr(), address);
    Ok(())
}

#[test]
fn dropping_the_handle_finishes_the_save() -> Outcome {
    let folder = tempdir()?;
    drop(Model::at(1).save_in_background(&folder)?);
    assert_eq!(step_at(&folder), 1);
    Ok(())
}

#[test]
fn a_fault_of_the_tree_shows_at_once_and_one_of_the_disk_on_waiting() -> Outcome {
    let folder = tempdir()?;
    let lazy = Model { layers: vec![Tensor::lazy(3)], step: 1 };
    assert_fails(lazy.save_in_background(&folder).map(drop), ErrorKind::Unfilled, "layers.0");
    std::fs::write(folder.path().join("file"), "no folder")?;
    let saving = Model::at(1).save_in_background(folder.path().join("file/model.pt"))?;
    assert_fails(saving.wait(), ErrorKind::Io, "model.pt");
    Ok(())
}
