//! An opened `Checkpoint`.

use paramtree::{Checkpoint, DType, ErrorKind, Format, Result, Source, StateDict, Tensor};

use crate::common::*;

#[test]
fn it_tells_its_format_metadata_and_ties() -> Result<()> {
    let checkpoint = Checkpoint::open(published("st-metadata.safetensors"))?;
    assert_eq!(checkpoint.format(), Format::Safetensors);
    assert_eq!(checkpoint.metadata()["step"], "1200");

    let scanned = StateDict::scan(Checkpoint::open(published("st-tied.safetensors"))?)?;
    assert_eq!(scanned.ties().collect::<Vec<_>>(), [("lm_head.weight", "embed.weight")]);
    assert!(scanned.len() == 4 && scanned.iter().all(|(_, tensor)| tensor.is_lazy()));
    Ok(())
}

#[test]
fn plain_values_deserialize_and_serialize() -> Result<()> {
    let checkpoint = Checkpoint::open(published("pt-training.pt"))?;
    assert_eq!(checkpoint.value("optimizer.param_groups.0.betas")?, Some((0.9, 0.999)));
    assert_eq!(checkpoint.value("optimizer.state.0.step")?, Some(3_u32));
    assert_eq!(checkpoint.value::<u32>("nothing")?, None);
    let message = failure(ErrorKind::Mismatch, checkpoint.value::<String>("epoch"));
    assert_says(&message, &["pt-training.pt", "`epoch`"]);

    let (key, value) = checkpoint.plain_values().next().unwrap();
    assert_eq!((key, &*serde_json::to_string(&value).unwrap()), ("epoch", "3"));
    Ok(())
}

#[test]
fn chunks_add_up_to_the_tensor() -> Result<()> {
    let data = Tensor::from(counting(0, &[70, 100])).to_bytes()?;
    let checkpoint =
        Checkpoint::from_bytes(deflated_npz(&npy("<f4", false, &[70, 100], &data), 0))?;
    for source in [Source::key("w"), Source::key("w").transpose()] {
        let chunks: Vec<_> =
            checkpoint.chunks(source.clone(), DType::F64, 3000)?.collect::<Result<_>>()?;
        assert_eq!(chunks.iter().map(|c| c.shape()).collect::<Vec<_>>(), [[3000], [3000], [1000]]);
        let bytes: Vec<_> = chunks.iter().flat_map(|chunk| chunk.to_bytes().unwrap()).collect();
        assert!(bytes == checkpoint.read_as(source, DType::F64)?.to_bytes()?);
    }
    Ok(())
}

#[test]
fn a_bad_request_names_the_key_and_the_file() -> Result<()> {
    let checkpoint = Checkpoint::open(published("pt-tied.pt"))?;
    assert_says(&failure(ErrorKind::Mismatch, checkpoint.read("nil")), &["pt-tied.pt", "`nil`"]);
    let result = checkpoint.read_as("mix.bias", DType::I8);
    assert_says(&failure(ErrorKind::Mismatch, result), &["pt-tied.pt", "`mix.bias`", "i8"]);
    failure(ErrorKind::InvalidInput, checkpoint.chunks("mix.bias", DType::F32, 0).map(drop));
    Ok(())
}

#[test]
fn numbered_scalars_are_gathered_into_a_list_or_a_map() -> Result<()> {
    use paramtree::{DeviceResident, ndarray::arr0};

    let mut dict: StateDict = (1..12_u8).map(|n| (format!("run.losses.{n}"), arr0(n))).collect();
    dict.insert_value("run.losses.0", 0)?;
    let file = tempfile::NamedTempFile::new()?;
    dict.save(file.path())?;

    let (checkpoint, losses) = (Checkpoint::open(file.path())?, Vec::from_iter(0..12_u8));
    assert_eq!(checkpoint.value("run.losses")?, Some(losses.clone()));
    let run = std::collections::BTreeMap::from([("losses".to_owned(), losses)]);
    assert_eq!(checkpoint.value("run")?, Some(run));
    assert_eq!(checkpoint.value::<serde_json::Value>("run.losses")?.unwrap()["11"], 11);

    dict.insert("run.losses.12", paramtree::ndarray::arr1(&[12_u8]));
    dict.save(file.path())?;
    let cut_short = Checkpoint::open(file.path())?.value::<Vec<u8>>("run.losses");
    assert_says(&failure(ErrorKind::Mismatch, cut_short), &["`run.losses.12`"]);
    Ok(())
}
