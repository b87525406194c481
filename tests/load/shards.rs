//! One rank's part of a checkpoint.

use paramtree::ndarray::{Array2, Axis, Ix2, Slice};
use paramtree::{
    AnyTensor, Checkpoint, DType, DeviceResident, ErrorKind, Load, Param, Result, Sharding, Source,
    StateDict,
};

fn data(name: &str) -> String {
    format!("{}/tests/data/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn any_number_of_ranks_cuts_any_format_along_any_axis() -> Result<()> {
    let names = [
        "formats/dcp-sharded",
        "formats/dcp-safetensors",
        "checkpoints/pt-strided.pt",
        "checkpoints/np-compressed.npz",
        "formats/h5-chunked.h5",
    ];
    for checkpoint in names.map(|name| Checkpoint::open(data(name)).unwrap()) {
        for (key, tensor) in
            StateDict::scan(&checkpoint)?.iter().filter(|(_, it)| it.dtype() == DType::F32)
        {
            let whole = checkpoint.read(Source::key(key))?.to_array::<f32>()?;
            for (axis, ranks) in
                (0..tensor.shape().len()).flat_map(|axis| [1, 2, 5].map(|ranks| (axis, ranks)))
            {
                for rank in 0..ranks {
                    let load = Load::new(&checkpoint).only(key).shard(
                        rank,
                        ranks,
                        &Sharding::new().split(key, axis),
                    );
                    let expected = whole.slice_axis(
                        Axis(axis),
                        Slice::from(Sharding::chunk(whole.shape()[axis], rank, ranks)),
                    );
                    assert_eq!(
                        StateDict::read(load)?[key],
                        AnyTensor::from(expected.to_owned()),
                        "{key}"
                    );
                }
            }
        }
    }
    assert_eq!([0, 1, 2, 3].map(|rank| Sharding::chunk(5, rank, 4)), [0..2, 2..4, 4..5, 5..5]);
    Ok(())
}

#[test]
fn a_tie_is_cut_by_any_of_its_names_and_slips_are_errors() -> Result<()> {
    #[derive(DeviceResident, Default)]
    #[resident(tie("head.weight", "embed"))]
    struct Lm {
        embed: Param<f32, Ix2>,
    }
    let stored = StateDict::from_iter([("embed", Array2::<f32>::zeros((10, 3)))]);
    let load = |rank, sharding: Sharding| {
        let mut model = Lm::default();
        model
            .load(Load::new(&stored).shard(rank, 4, &sharding))
            .map(|_| model.embed.shape().to_vec())
    };
    let split = |pattern, axis| Sharding::new().split(pattern, axis);
    assert_eq!(load(3, split("*.weight", 0))?, [1, 3]);
    for (outcome, kind) in [
        (load(4, split("*", 0)), ErrorKind::InvalidInput),
        (load(0, split("*", 2)), ErrorKind::Mismatch),
        (load(0, split("weight", 0)), ErrorKind::Mismatch),
        (load(0, split("*", 0).split("embed", 1)), ErrorKind::InvalidInput),
    ] {
        assert_eq!(outcome.unwrap_err().kind(), kind);
    }
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_rank_reads_little_more_than_its_own_bytes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    Param::<f32, _>::zeros((200, 1024))?.save(&folder)?;
    for axis in [0, 1] {
        let before = crate::common::kernel_count("io", "rchar");
        StateDict::read(Load::new(&folder).shard(1, 4, &Sharding::new().split("*", axis)))?;
        assert!(crate::common::kernel_count("io", "rchar") - before < 210 << 10);
    }
    Ok(())
}
