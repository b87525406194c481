//! Tensor data that cannot be read, and metadata, never vanish in silence.

use paramtree::{
    AnyTensor, Checkpoint, DType, DeviceResident, ErrorKind, Load, Result, Save, StateDict,
};

use crate::common::*;

fn byte() -> StateDict {
    StateDict::from_iter([("a", AnyTensor::lazy(DType::U8, &[]))])
}

#[test]
fn it_is_an_error_of_a_load_a_read_and_a_conversion_onto_itself() -> Result<()> {
    let file = File::with_unreadable_tensor();
    let before = std::fs::read(&file)?;
    for message in [
        failure(ErrorKind::Mismatch, byte().load(&file)),
        failure(ErrorKind::Mismatch, byte().load(Load::new(&file).allow_missing("*"))),
        failure(ErrorKind::Format, StateDict::read(&file)),
        failure(ErrorKind::Format, paramtree::convert(&file, &file)),
    ] {
        assert_says(&message, &["`m.z`", "sparse", "cannot be read"]);
    }
    assert_eq!(std::fs::read(&file)?, before);
    assert_eq!(StateDict::scan(&file)?.len(), 1);
    Ok(())
}

#[test]
fn options_can_leave_it_out() -> Result<()> {
    let file = File::with_unreadable_tensor();
    for load in [Load::new(&file).ignore("m.*"), Load::new(&file).only("a")] {
        byte().load(&load)?;
        assert_eq!(StateDict::read(&load)?.len(), 1);
    }
    assert_eq!(byte().load(Load::new(&file).allow_unused("m.z"))?.skipped().len(), 1);
    Ok(())
}

#[test]
fn metadata_survives_a_read_and_a_save() -> Result<()> {
    for (from, to) in FORMATS.into_iter().zip(FORMATS.into_iter().rev()) {
        let (first, second) = (File::new(from), File::new(to));
        linears([""]).save(Save::new(&first).metadata("licence", "MIT").metadata("run", "a"))?;
        let mut dict = StateDict::read(&first)?;
        dict.metadata_mut().insert("step".into(), "7".into());
        dict.save(Save::new(&second).metadata("run", "b"))?;

        let checkpoint = Checkpoint::open(&second)?;
        let found = ["licence", "run", "step"].map(|name| &checkpoint.metadata()[name]);
        assert_eq!(found, ["MIT", "b", "7"], "{from} to {to}");
    }
    Ok(())
}
