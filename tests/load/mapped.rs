//! Leaves that point into their file.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use std::fs;
use std::path::Path;

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{
    AnyTensor, DType, DeviceResident, ErrorKind, Load, Result, Save, StateDict, Tensor,
};

fn mapped(path: impl AsRef<Path>) -> Load {
    // SAFETY: these tests change a file only through saves, or while nothing maps it.
    unsafe { Load::new(path).mapped() }
}

fn layers(value: f32) -> Vec<Tensor<f32, Ix1>> {
    [3, 1000, 7].map(|len| Array1::from_elem(len, value).into()).into()
}

fn lies_in(tensor: &Tensor<f32, Ix1>, file: &Path) -> bool {
    let address = tensor.view().unwrap().as_ptr().addr();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(file.to_str().unwrap())).any(|line| {
        let mut ends = line.split([' ', '-']).map(|end| usize::from_str_radix(end, 16).unwrap());
        (ends.next().unwrap()..ends.next().unwrap()).contains(&address)
    })
}

#[test]
fn leaves_lie_in_the_file_until_they_are_written_and_no_save_disturbs_them() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for path in ["a.safetensors", "a.pt", "a.gguf", "a.npz"].map(|name| folder.path().join(name)) {
        layers(1.0).save(&path)?;
        let mut model = layers(0.0);
        assert_eq!(model.load(mapped(&path))?.unmapped().len(), 0);
        model[0].view_mut()?.fill(5.0);
        assert_eq!(Vec::from_iter(model.iter().map(|it| lies_in(it, &path))), [false, true, true]);
        assert_eq!(StateDict::read(&path)?["0"].view::<f32>()?.sum(), 3.0);

        layers(2.0).save(Save::new(&path).atomic(false))?;
        model.save(&path)?;
        assert_eq!((model[0].view()?.sum(), model[1].view()?.sum()), (15.0, 1000.0));
    }
    Ok(())
}

#[test]
fn whatever_we_write_is_aligned_for_it() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let dtypes = [DType::I8, DType::F64, DType::F16, DType::I32, DType::I64];
    let mut dict: StateDict =
        dtypes.iter().map(|&it| (it.to_string(), AnyTensor::zeros(it, &[3]).unwrap())).collect();
    for path in ["a.safetensors", "a.pt", "a.gguf"].map(|name| folder.path().join(name)) {
        dict.save(&path)?;
        assert_eq!(dict.load(mapped(&path))?.unmapped().len(), 0);
    }
    Ok(())
}

#[test]
fn the_rest_is_read_as_usual_and_reported() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("a.safetensors");
    layers(1.0).save(Save::new(&path).dtype_for("0", DType::BF16))?;
    let mut model = layers(0.0);
    model[2].to_device("native:1")?;
    let report = model.load(mapped(&path))?;
    assert_eq!(Vec::from_iter(report.unmapped()), ["0", "2"]);
    assert!(report.to_string().contains("2 not mapped"));
    assert_eq!((model[0].view()?.sum(), model[2].view()?.sum()), (3.0, 7.0));

    for name in ["st-unaligned.safetensors", "np-compressed.npz", "pt-strided.pt"] {
        let path = format!("{}/tests/data/checkpoints/{name}", env!("CARGO_MANIFEST_DIR"));
        let (expected, mut dict) = (StateDict::read(&path)?, StateDict::scan(&path)?);
        assert!(dict.load(mapped(&path))?.unmapped().len() > 0, "{name}");
        for (key, tensor) in &expected {
            assert_eq!(dict[key].to_bytes()?, tensor.to_bytes()?);
        }
    }
    Ok(())
}

#[test]
fn a_checksum_is_still_verified() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("a.pt");
    layers(1.0).save(&path)?;
    let mut bytes = fs::read(&path)?;
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&path, bytes)?;
    assert_eq!(layers(0.0).load(mapped(&path)).unwrap_err().kind(), ErrorKind::Format);
    Ok(())
}
