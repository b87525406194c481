//! `mem::forget` on a guard or a handle may leak, and can do nothing worse. `tests/cuda/guards.rs`
//! has the same for CUDA's guards.

use std::sync::mpsc;
use std::{mem, ops};

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{DeviceResident, ErrorKind, Prefetch, Save, Shared, Tensor};

use crate::gpu::Outcome;

fn layers() -> Vec<Tensor<u8, Ix1>> {
    (0..4).map(|n| Array1::from_elem(1000, n).into()).collect()
}

#[test]
fn a_background_save_outlives_its_handle_and_its_tree() -> Outcome {
    let (folder, tree) = (tempfile::tempdir()?, layers());
    let (dropped, wait_for_drop) = mpsc::channel::<()>();
    let (alive, wait_for_end) = mpsc::channel::<()>();
    let save = Save::new(&folder).sync(false).progress(move |_| {
        let _ = (&alive, wait_for_drop.recv());
        ops::ControlFlow::Continue(())
    });
    mem::forget(tree.save_in_background(save)?);
    drop((tree, dropped));
    // The callback goes when the save's thread ends.
    assert!(wait_for_end.recv().is_err());

    let mut back = vec![Tensor::<u8, Ix1>::default(); 4];
    assert_eq!(back.load(folder.path()).and_then(|_| back[3].to_bytes())?, [3; 1000]);
    Ok(())
}

#[test]
fn a_prefetched_layer_outlives_its_iterator_and_its_tree() -> Outcome {
    let tree = layers();
    let mut fetched = Prefetch::new("native:1")?.layers(&tree)?;
    let second = fetched.nth(1).unwrap()?;
    mem::forget(fetched);
    drop(tree);
    assert_eq!(second.to_bytes()?, [1; 1000]);
    Ok(())
}

#[test]
fn a_node_whose_guard_was_forgotten_is_an_error_to_move() {
    let mut tree = Shared::new(layers());
    mem::forget(tree.write());
    assert_eq!(tree.to_device("native:1").unwrap_err().kind(), ErrorKind::InvalidTree);
}
