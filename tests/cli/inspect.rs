use paramtree::StateDict;
use serde_json::json;

use crate::common::{Desk, data, transformer, vector, zeros};

#[test]
fn layers_that_are_alike_fold_and_a_tie_counts_once() {
    let (desk, mut model) = (Desk::new(), transformer());
    model.insert("h.5.fc.bias", zeros(&[32]));
    model.insert_value("step", 7).unwrap();
    desk.save("m.safetensors", &model);
    let expected = "\
m.safetensors
safetensors, 26 tensors, 4832 elements, 18.9 KiB

key                dtype  shape         size       share
wte.weight         f32    [64, 16]   4.0 KiB  21%  █▊
h                                   14.9 KiB  79%  ██████▎
├ {0..4,6..11}.fc                   13.8 KiB  73%  █████▉
│ ├ weight         f32    [16, 16]  11.0 KiB  58%  ████▋
│ └ bias           f32    [64]       2.8 KiB  15%  █▏
└ 5.fc                               1.1 KiB   6%  ▌
  ├ weight         f32    [16, 16]   1.0 KiB   5%  ▍
  └ bias           f32    [32]         128 B  <1%
step               = 7
lm_head.weight     tied to wte.weight

metadata: format = pt
";
    assert_eq!(desk.ok(&["inspect", "m.safetensors"]), expected);
    assert!(desk.ok(&["inspect", "m.safetensors", "--all"]).contains("└ 11.fc"));
    assert!(!desk.ok(&["inspect", "m.safetensors", "--depth", "1"]).contains("bias"));
}

#[cfg(unix)]
#[test]
fn a_hub_name_without_its_scheme_gets_a_hint() {
    let error = StateDict::scan("org/model-1.5B").unwrap_err().to_string();
    assert!(error.ends_with("write hf://org/model-1.5B"), "{error}");
}

#[test]
fn only_the_header_is_read() {
    let desk = Desk::new();
    desk.sparse("huge.safetensors", 1 << 40);
    assert!(desk.ok(&["inspect", "huge.safetensors"]).contains("274.9 G elements, 1.0 TiB"));
}

#[test]
fn json_lists_every_key_of_every_format() {
    for name in ["pt-tied.pt", "pt-legacy.pth", "np-compressed.npz", "np-plain.npy", "pt-sharded"] {
        let (status, report) = Desk::new().json(&["inspect", &data(name)]);
        let (dict, tensors) = (StateDict::scan(data(name)).unwrap(), &report["tensors"]);
        assert_eq!((status, tensors.as_array().unwrap().len()), (0, dict.len()));
        for listed in tensors.as_array().unwrap() {
            assert_eq!(listed["shape"], json!(dict[listed["key"].as_str().unwrap()].shape()));
        }
    }
}

#[test]
fn stats_span_chunks_and_leave_out_what_is_not_finite() {
    let mut ramp: Vec<f32> = (0..120_000).map(|n| n as f32).collect();
    ramp.extend([f32::NAN, f32::NAN, f32::NEG_INFINITY]);
    let desk = Desk::new();
    desk.save("m.pt", &StateDict::from_iter([("net.module.ramp", vector(&ramp))]));

    let options = ["inspect", "m.pt", "--stats", "--select", "net", "--strip-prefix", "module."];
    let stats = desk.json(&options).1["tensors"][0]["stats"].take();
    let number = |name: &str| stats[name].as_f64().unwrap();
    assert_eq!(["min", "max", "nan", "infinite"].map(number), [0.0, 119_999.0, 2.0, 1.0]);
    assert!((number("mean") - 59_999.5).abs() < 1e-6);
    let bins: Vec<u64> = serde_json::from_value(stats["histogram"].clone()).unwrap();
    assert_eq!(bins.iter().sum::<u64>(), 120_000);
    assert!(bins.iter().all(|bin| bin.abs_diff(10_000) <= 512), "{bins:?}");
    assert!(desk.ok(&options).ends_with("not finite: ramp\n"));
}

#[test]
fn stats_hold_at_the_ends_of_the_floats() {
    let (desk, tiny) = (Desk::new(), f64::from_bits(1));
    let layers =
        [[-tiny, tiny], [f64::MAX, f64::MAX], [f64::MIN, f64::MAX], [0.0, -0.0], [-1e-30, 0.0]];
    let keyed = layers.iter().enumerate().map(|(n, values)| (format!("h.{n}"), vector(values)));
    desk.save("m.pt", &keyed.collect());

    let report = desk.json(&["inspect", "m.pt", "--stats"]).1;
    let means = [0, 1, 2, 3].map(|n| report["tensors"][n]["stats"]["mean"].as_f64().unwrap());
    assert_eq!(means, [0.0, f64::MAX, 0.0, 0.0]);
    assert!(desk.ok(&["inspect", "m.pt", "--stats"]).contains("-1.80e308  1.80e308"));
}

#[test]
fn unreadable_data_is_named_and_stops_only_what_needs_it() {
    let (desk, file) = (Desk::new(), data("../reported/pt-sparse.pt"));
    let cause = "sparse tensor";
    assert!(desk.ok(&["inspect", &file]).contains(&format!("unreadable: head, a {cause}")));
    assert_eq!(desk.json(&["inspect", &file]).1["unreadable"], json!({ "head": cause }));

    assert!(desk.trouble(&["plan", &file, "--budget", "cpu=1GiB"]).contains(cause));
    desk.ok(&["plan", &file, "--ignore", "head", "--budget", "cpu=1GiB"]);
}

#[test]
fn only_reading_the_data_needs_the_limit() {
    let desk = Desk::new();
    desk.save("m.pt", &transformer());
    desk.ok(&["inspect", "m.pt", "--limit", "8KiB"]);
    assert!(desk.trouble(&["inspect", "m.pt", "--stats", "--limit", "8KiB"]).contains("--limit"));
}
