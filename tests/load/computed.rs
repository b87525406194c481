//! Leaves that a closure computes from stored tensors. The manual's recipes meet the real libraries.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use paramtree::half::bf16;
use paramtree::ndarray::{Array2, ArrayD, Axis, Ix2, array};
use paramtree::{
    DeviceResident, Error, ErrorKind, Load, Result, Source, StateDict, Tensor, convert,
};

fn stored(layers: usize, side: usize) -> Result<tempfile::TempDir> {
    let matrix = |n| {
        Tensor::from(Array2::from_shape_fn((side, side), |(row, column)| {
            (n + 2 * row + column) as f32
        }))
    };
    let keys =
        (0..layers).flat_map(|n| [(format!("{n}.a"), matrix(n)), (format!("{n}.b"), matrix(0))]);
    let folder = tempfile::tempdir()?;
    StateDict::from_iter(keys).save(&folder).map(|()| folder)
}

#[test]
fn each_leaf_is_computed_once_however_many_chunks_it_has() -> Result<()> {
    let (file, calls) = (stored(3, 1500)?, Arc::new(AtomicUsize::new(0)));
    let counter = calls.clone();
    let difference = Source::compute::<f32>(["*.a", "*.b"], move |parts| {
        counter.fetch_add(1, SeqCst);
        Ok(&parts[0] - &parts[1])
    });
    let (load, out) = (Load::new(&file).source("*", difference), tempfile::tempdir()?);
    let mut model = vec![Tensor::<bf16, Ix2>::default(); 3];
    model.load(&load)?;
    assert!((0..3).all(|n| model[n].view().unwrap().iter().all(|x| x.to_f32() == n as f32)));
    convert(&load, &out)?;
    assert_eq!((calls.load(SeqCst), StateDict::scan(&out)?.len()), (6, 3));
    Ok(())
}

#[test]
fn a_computed_source_is_a_part_of_others_and_has_them_for_parts() -> Result<()> {
    let turned = Source::compute::<f64>([Source::key("0.a").transpose()], |mut parts| {
        Ok(parts.remove(0).reversed_axes())
    });
    let sums = Source::compute_shaped::<f64>(&[1, 2], ["0.b"], |parts| {
        Ok(parts[0].sum_axis(Axis(0)).insert_axis(Axis(0)))
    });
    let source = Source::join(0, [turned, sums]).slice(0, 1..).transpose();
    let dict = StateDict::read(Load::new(&stored(1, 2)?).source("w", source))?;
    assert_eq!(dict["w"].view::<f64>()?, array![[2.0, 2.0], [3.0, 4.0]].into_dyn());
    Ok(())
}

#[test]
fn a_closure_that_fails_or_gives_another_shape_changes_nothing() -> Result<()> {
    let file = stored(1, 2)?;
    let parts = ["0.a", "0.b"];
    for (source, kind, cause) in [
        (
            Source::compute::<f32>(parts, |_| Err(Error::other("no luck"))),
            ErrorKind::Other,
            "no luck",
        ),
        (
            Source::compute::<f32>(parts, |_| Ok(ArrayD::zeros(vec![4]))),
            ErrorKind::Mismatch,
            "shape [4]",
        ),
        (Source::compute::<i32>(parts, |_| unreachable!()), ErrorKind::Mismatch, "closure's i32"),
        (Source::compute::<f32>([""; 0], |_| unreachable!()), ErrorKind::Mismatch, "at least one"),
    ] {
        let mut model = vec![Tensor::from(Array2::<f32>::ones((2, 2)))];
        let error = model.load(Load::new(&file).source("0", source)).unwrap_err();
        assert!(
            error.kind() == kind
                && error.to_string().contains(cause)
                && error.to_string().contains("`0`"),
            "{error}"
        );
        assert_eq!(model[0].view()?.sum(), 4.0);
    }
    Ok(())
}
