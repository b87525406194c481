//! Copying one checkpoint into another.

use std::ops::ControlFlow;

use paramtree::half::bf16;
use paramtree::{
    Checkpoint, DType, ErrorKind, Load, Result, Save, Source, StateDict, Tensor, convert,
};

use crate::common::*;

#[test]
fn every_format_converts_to_every_other() -> Result<()> {
    let names = ["hf-gpt2-sharded", "pt-strided.pt", "pt-tied.pt", "np-compressed.npz"];
    for (from, format) in names.map(published).iter().flat_map(|f| FORMATS.map(|to| (f, to))) {
        let to = File::new(format);
        convert(from, Save::new(&to).sync(false))?;
        assert!(contents(&StateDict::read(&to)?) == contents(&StateDict::read(from)?), "{from:?}");
    }
    Ok(())
}

#[test]
fn ties_values_and_metadata_are_kept() -> Result<()> {
    let to = File::new("safetensors");
    convert(published("pt-tied.pt"), &to)?;
    assert_eq!(StateDict::scan(&to)?.ties().count(), 1);
    convert(published("pt-training.pt"), &to)?;
    assert_eq!(Checkpoint::open(&to)?.value("optimizer.param_groups.0.lr")?, Some(0.01));
    convert(published("st-metadata.safetensors"), Save::new(&to).metadata("step", "0"))?;
    let checkpoint = Checkpoint::open(&to)?;
    assert_eq!(
        [&checkpoint.metadata()["step"], &checkpoint.metadata()["config"]],
        ["0", r#"{"width": 3}"#]
    );
    Ok(())
}

#[test]
fn a_file_is_renamed_filtered_joined_and_cast_over_itself() -> Result<()> {
    let file = File::of(&linears(["m.q.", "m.k."]), "safetensors");
    let load = Load::new(&file).strip_prefix("m.").ignore("*.bias");
    let load = load.source("qk", Source::join(0, ["q.weight", "k.weight"]));
    convert(load, Save::new(&file).dtype(DType::BF16))?;

    let mut expected = counting(0, &[4, 3]);
    expected.iter_mut().skip(6).for_each(|value| *value += 1994.0);
    let expected = StateDict::from_iter([("qk", Tensor::from(expected.mapv(bf16::from_f32)))]);
    assert_eq!(contents(&StateDict::read(&file)?), contents(&expected));
    Ok(())
}

#[test]
fn a_tensor_that_cannot_be_read_is_dropped_only_on_request() -> Result<()> {
    let file = File::with_unreadable_tensor();
    assert_says(&failure(ErrorKind::Format, convert(&file, &file)), &["`m.z`", "sparse", "ignore"]);
    assert_eq!(Checkpoint::open(&file)?.skipped().len(), 1);
    convert(Load::new(&file).strip_prefix("m.").ignore("z"), &file)?;
    assert_eq!(StateDict::scan(&file)?.keys().collect::<Vec<_>>(), ["a"]);
    Ok(())
}

#[test]
fn a_cancelled_conversion_writes_nothing() {
    let to = File::new("pt");
    let load = Load::new(linears([""])).progress(|_| ControlFlow::Break(()));
    failure(ErrorKind::Cancelled, convert(load, &to));
    assert_eq!(to.as_ref().parent().unwrap().read_dir().unwrap().count(), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn memory_stays_far_below_the_size_of_one_tensor() {
    crate::gpu::Setup::new().gpus(0).alone().run(|_| {
        let (from, to) = (File::sparse(2, 8192, 4096), File::new("pt"));
        let before = kernel_count("status", "VmHWM");
        convert(&from, Save::new(&to).sync(false))?;
        let kibibytes = kernel_count("status", "VmHWM") - before;
        assert!(kibibytes < 48 << 10, "{kibibytes} KiB for two tensors of 128 MiB");
        assert!(to.as_ref().metadata()?.len() > 256 << 20);
        Ok(())
    });
}

#[test]
fn options_that_leave_nothing_do_not_empty_the_file() -> Result<()> {
    let mut stored = linears(["model."]);
    stored.insert_value("args", std::collections::BTreeMap::from([("rate", 1)]))?;
    let file = File::of(&stored, "pt");
    let load = || Load::new(&file);
    for load in [
        load().select("state_dict"),
        load().only("model"),
        load().ignore("*"),
        load().select("args.rate"),
    ] {
        failure(ErrorKind::Mismatch, convert(load, &file));
    }
    assert_eq!(contents(&StateDict::read(&file)?), contents(&stored));
    Ok(())
}
