use paramtree::ErrorKind::InvalidDevice;
use paramtree::{ArrayFamily, Device, DeviceType, GpuIndex, Param, Result, get_device};

use crate::{device, on, refused};

#[test]
fn what_chainer_or_torch_accepts_means_the_same_here() {
    // Python reads these, and we refuse them on purpose or have no such device.
    let ours_to_refuse = ["@cupy: 1", "1_0", "\u{661}", "cuda:128", "cuda:256", "cpu:1"];
    let not_ours = ["xpu:0", "xla:0", "hip:0", "meta"];
    // Neither reads these, or the table could not tell.
    let ours_to_read = [
        ("@NumPy", "cpu"),
        (" @numpy", "cpu"),
        ("CPU", "cpu"),
        ("native", "native:0"),
        ("native:0", "native:0"),
        ("native:1", "native:1"),
        ("cuda:00", "cuda:0"),
        ("cuda:01", "cuda:1"),
        ("cuda:+1", "cuda:1"),
        (" cuda:0", "cuda:0"),
        ("cuda:0\n", "cuda:0"),
        ("CUDA:0", "cuda:0"),
        ("gpu", "cuda:0"),
        ("gpu:0", "cuda:0"),
        ("npu:0", "npu:0"),
        ("mlu:1", "mlu:1"),
        ("musa:0", "musa:0"),
    ];
    let rows: Vec<&str> = include_str!("../data/device-specs.tsv").lines().skip(1).collect();
    assert_eq!(rows.len(), 85);
    for row in rows {
        let [spec, chainer, torch] = row.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let spec: String = serde_json::from_str(spec).unwrap();
        let expected = match (chainer, torch) {
            _ if ours_to_refuse.contains(&&*spec) || not_ours.contains(&&*spec) => None,
            ("@numpy", _) | (_, "cpu" | "cpu:0") => Some("cpu".into()),
            ("needs-ideep", _) => Some("@intel64".into()),
            (_, "cuda" | "mps") => Some(format!("{torch}:0")),
            _ if chainer.starts_with("needs-cupy") => Some(chainer.replace("needs-", "@")),
            (_, "RuntimeError") => {
                ours_to_read.iter().find(|(s, _)| *s == spec).map(|(_, d)| d.to_string())
            }
            _ => Some(torch.into()),
        };
        let parsed = spec.parse::<Device>().map(|device| device.to_string());
        assert_eq!(parsed.map_err(|error| error.kind()), expected.ok_or(InvalidDevice), "{spec:?}");
    }
}

#[test]
fn a_refusal_lists_the_forms_and_suggests_the_near_one() {
    for (slip, near) in [
        ("cuda0", "cuda:0"),
        ("cupy:0", "@cupy:0"),
        ("@cupy", "@cupy:0"),
        ("@cuda:1", "cuda:1"),
        ("cdua:2", "cuda:2"),
        ("numpy", "@numpy"),
        ("cuda: 3", "cuda:3"),
        ("intel64", "@intel64"),
    ] {
        let error =
            refused(slip.parse::<Device>(), InvalidDevice, &format!("did you mean `{near}`"));
        assert!(error.to_string().contains("native:N"));
    }
    refused("cpu:1".parse::<Device>(), InvalidDevice, "`native:1`");
    refused("cuda:0,1".parse::<Device>(), InvalidDevice, "`DeviceManager::new` reads a list");
    refused("auto".parse::<Device>(), InvalidDevice, "get_device");
    for other in ["xpu:0", "", "meta"] {
        assert!(
            !refused(other.parse::<Device>(), InvalidDevice, "forms").to_string().contains("mean")
        );
    }
}

#[test]
fn an_index_out_of_range_is_never_wrapped() {
    refused(get_device(1_u64 << 32), InvalidDevice, "4294967296");
    refused(get_device(u64::MAX), InvalidDevice, "out of range");
    refused("native:4294967297".parse::<Device>(), InvalidDevice, "out of range");
    refused("mps:1".parse::<Device>(), InvalidDevice, "out of range");
    assert_eq!(get_device(i64::MIN).unwrap(), Device::CPU);
}

#[test]
fn names_have_their_memory_fallback_and_family() {
    use ArrayFamily::*;
    let table = [
        ("cpu", Some("cpu"), NumPy),
        ("native:0", Some("cpu"), ChainerX),
        ("native:1", Some("cpu"), ChainerX),
        ("@cupy:1", Some("@cupy:1"), CuPy),
        ("cuda:1", Some("@cupy:1"), ChainerX),
        ("cuda:0", Some("@cupy:0"), ChainerX),
        ("@intel64", None, NumPy),
        ("pinned", None, NumPy),
        ("mps:0", None, ChainerX),
        ("wgpu:2", None, ChainerX),
        ("mlu:1", None, ChainerX),
        ("npu:1", None, ChainerX),
        ("musa:1", None, ChainerX),
    ];
    for (name, fallback, family) in table {
        let named = device(name);
        assert_eq!(named.to_string(), name);
        assert_eq!((named.fallback_device().ok(), named.xp()), (fallback.map(device), family));
        for (other, ..) in table {
            let twins = [["cpu", "native:0"], ["@cupy:1", "cuda:1"]];
            let one = name == other
                || twins.iter().any(|pair| pair.contains(&name) && pair.contains(&other));
            assert_eq!(named.shares_memory_with(device(other)), one, "{name} and {other}");
            assert_eq!(named == device(other), name == other);
        }
        assert_eq!(serde_json::to_string(&named).unwrap(), format!("{name:?}"));
        assert_eq!(
            postcard::from_bytes::<Device>(&postcard::to_stdvec(&named).unwrap()).unwrap(),
            named
        );
    }
    let read: Vec<Device> = serde_json::from_str(r#"[-1, 2, "GPU:3"]"#).unwrap();
    assert_eq!(read, ["cpu", "@cupy:2", "cuda:3"].map(device));
}

#[test]
fn a_device_is_built_from_a_type_and_one_index() -> Result<()> {
    assert_eq!(Device::default(), Device::CPU);
    let built = Device::new(DeviceType::Npu, 3)?;
    assert_eq!((built, built.device_type(), built.index()), (device("npu:3"), DeviceType::Npu, 3));
    assert_eq!(Device::new("GPU", 1)?, device("cuda:1"));
    refused(Device::new("cuda:1", 0), InvalidDevice, "index already");
    refused(Device::new(DeviceType::Cpu, 1), InvalidDevice, "native:1");
    Ok(())
}

#[test]
fn a_gpu_index_comes_from_anything_that_names_one() -> Result<()> {
    let (strict, kind) = (GpuIndex::new(), GpuIndex::new().allow_ambient().allow_cpu());
    let _ambient = device("cuda:5").make_ambient();
    let lazy = Param::<f32, _>::lazy(1);
    let found =
        [strict.of(2)?, strict.of("cuda:3")?, strict.of(device("@cupy:4"))?, strict.of(&lazy)?];
    assert_eq!(found, [2, 3, 4, 5].map(Some));
    refused(strict.of(None), InvalidDevice, "index");
    refused(strict.of("cuda"), InvalidDevice, "index");
    assert_eq!([kind.of(None)?, kind.of("cuda")?], [Some(5); 2]);
    refused(strict.of(-1), InvalidDevice, "cpu is not");
    assert_eq!([kind.of(-1)?, kind.of(on("native:1"))?], [None; 2]);
    refused(kind.of("npu:0"), InvalidDevice, "npu:0");
    Ok(())
}
