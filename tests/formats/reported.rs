//! The kinds of file that people report trouble with are read right, or refused for their true cause.

use std::path::PathBuf;

use paramtree::{Checkpoint, ErrorKind, StateDict};

use crate::conformance::{Expected, Tensor, cases_in, check};

/// The cases that do not open, and what the error says.
const REFUSED: [(&str, &str); 5] = [
    ("dcp-beside-scheduler", "`scheduler.bin`; name one of its subfolders: `pytorch_model_fsdp_0`"),
    ("hf-diffusers-pipeline", "diffusers pipeline; name one part: `unet`"),
    ("pt-package.pt", "`torch.package`"),
    ("pt-two-in-one.zip", "several PyTorch checkpoints"),
    ("pt-unpacked", "unzipped"),
];

/// The cases that open with unreadable data: all its keys, and a part of each one's cause.
const UNREADABLE: [(&str, &[&str], &str); 6] = [
    ("np-bfloat16.npz", &["stem"], "V2"),
    ("pt-enum-keys.pt", &["ema.<__main__.Stage>"], "dict key of type __main__.Stage"),
    ("pt-sparse.pt", &["head"], "sparse"),
    ("pt-whole-extra-state.pt", &["stem.amax"], "outside the state dict of __main__.Scaled"),
    ("pt-whole-quantised-conv.pt", &["stem"], "inside torch.ao.nn.quantized"),
    (
        "pt-whole-quantised.pt",
        &["head._packed_params._packed_params", "stem._packed_params._packed_params"],
        "outside the state dict of torch.ao.nn.quantized",
    ),
];

/// It has a test of its own.
const METADATA_CASE: &str = "st-metadata-names-a-key.safetensors";

fn cases() -> impl Iterator<Item = (String, PathBuf, Expected)> {
    let named = |(path, expected): (PathBuf, _)| {
        (path.file_name().unwrap().to_str().unwrap().to_owned(), path, expected)
    };
    let cases = cases_in("reported");
    assert_eq!(cases.len(), 43);
    cases.into_iter().map(named)
}

#[test]
fn every_case_is_read_right_or_refused_for_its_cause() {
    for (name, path, mut expected) in cases().filter(|(name, ..)| name != METADATA_CASE) {
        println!("{name}");
        let opened = Checkpoint::open(&path);
        if let Some((_, cause)) = REFUSED.iter().find(|case| case.0 == name) {
            let error = opened.unwrap_err();
            let message = error.to_string().replace(path.to_str().unwrap(), "");
            assert!(message.contains(cause) && !message.contains("damaged"), "{message}");
            assert_eq!(error.kind(), ErrorKind::Format);
        } else if let Some((_, keys, cause)) = UNREADABLE.iter().find(|case| case.0 == name) {
            check_the_readable_rest(&opened.unwrap(), keys, cause, &expected);
        } else {
            if name == "pt-whole-dill.pt" {
                expected.objects.insert("ema.head_grid".into(), "non-persistent buffer".into());
            }
            assert_eq!(opened.as_ref().unwrap().unreadable().count(), 0);
            check(opened, &expected, &name);
        }
    }
}

#[test]
fn metadata_that_happens_to_name_a_key_is_no_tensor() {
    let (name, path, expected) = cases().find(|(name, ..)| name == METADATA_CASE).unwrap();
    check(Checkpoint::open(path), &expected, &name);
}

fn check_the_readable_rest(found: &Checkpoint, keys: &[&str], cause: &str, expected: &Expected) {
    let mut unreadable: Vec<_> = found.unreadable().collect();
    unreadable.sort_unstable();
    assert_eq!(Vec::from_iter(unreadable.iter().map(|(key, _)| *key)), keys);
    for (key, kind) in unreadable {
        assert!(kind.contains(cause), "{key}: {kind}");
        assert!(found.read(key).unwrap_err().to_string().contains(cause));
    }
    for key in StateDict::scan(found).unwrap().keys() {
        assert_eq!(Tensor::of(&found.read(key).unwrap()), expected.tensors[key], "{key}");
    }
}
