use paramtree::ndarray::Array2;
use paramtree::{AnyTensor, StateDict};
use serde_json::{Value, json};

use crate::common::{Desk, data, transformer, vector, zeros};

fn diff(a: AnyTensor, b: AnyTensor, options: &[&str]) -> (i32, Value) {
    let desk = Desk::new();
    desk.save("a.safetensors", &StateDict::from_iter([("x", a)]));
    desk.save("b.pt", &StateDict::from_iter([("x", b)]));
    desk.json(&[&["diff", "a.safetensors", "b.pt"], options].concat())
}

#[test]
fn the_report_names_each_kind_of_difference() {
    let (desk, mut a, mut b) = (Desk::new(), transformer(), transformer());
    (0..12).for_each(|layer| drop(b.remove(&format!("h.{layer}.fc.bias"))));
    b.insert("h.2.fc.weight", zeros(&[16, 8]));
    a.insert("gain", vector(&[1.0_f32, 2.0, 3.0]));
    b.insert("gain", vector(&[1.0_f64, 2.001, 3.0]));
    a.insert_value("step", 1).unwrap();
    b.insert_value("step", 2).unwrap();
    b.insert_value("note", "new").unwrap();
    desk.save("a.pt", &a);
    desk.save("b.pt", &b);

    let expected = "\
only in A (12)
  h.{0..11}.fc.bias

only in B (1)
  note

shapes differ (1)
key            A         B
h.2.fc.weight  [16, 16]  [16, 8]

dtypes differ (1)
key   A    B
gain  f32  f64

plain values differ (1)
key   A  B
step  1  2

numbers differ (1)
key, and where they are furthest apart  differing  largest  A      B
gain[1]                                       33%  1.00e-3  2  2.001

different: the numbers of 1 of 14 tensors
";
    let ran = desk.run(&["diff", "a.pt", "b.pt"]);
    assert_eq!(ran.out, expected);
    assert_eq!(ran.status, 1);
    assert_eq!(desk.ok(&["diff", "a.pt", "a.pt"]), "equal: 27 tensors\n");
    assert!(desk.trouble(&["diff", "a.pt", "absent.pt"]).contains("absent.pt"));
}

#[test]
fn the_largest_difference_is_found_in_any_chunk() {
    let (a, mut b) = (Array2::<f32>::zeros((300, 400)), Array2::<f32>::zeros((300, 400)));
    (b[[0, 1]], b[[299, 7]]) = (0.5, -2.0);
    let expected = json!([{
        "key": "x", "elements": 120_000, "differing": 2,
        "difference": 2.0, "index": [299, 7], "a": 0.0, "b": -2.0,
    }]);
    assert_eq!(diff(a.into(), b.into(), &[]).1["tensors"], expected);
}

#[test]
fn tolerances_add_up_and_are_relative_to_b() {
    let status = |options: &[&str]| diff(vector(&[8.0_f32]), vector(&[16.0_f32]), options).0;
    assert_eq!([status(&["--atol", "8"]), status(&["--atol", "7.9"])], [0, 1]);
    assert_eq!([status(&["--rtol", "0.5"]), status(&["--rtol", "0.4"])], [0, 1]);
    assert_eq!(status(&["--atol", "4", "--rtol", "0.25"]), 0);
    assert!(Desk::new().trouble(&["diff", "a", "b", "--atol", "-1"]).contains("not negative"));
}

#[test]
fn nan_and_the_infinities_agree_only_with_themselves() {
    let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1.0];
    assert_eq!(diff(vector(&odd), vector(&odd), &[]).0, 0);
    let shifted = [f32::INFINITY, f32::NEG_INFINITY, 1.0, f32::NAN];
    let (status, report) = diff(vector(&odd), vector(&shifted), &["--atol", "1e30", "--rtol", "9"]);
    assert_eq!((status, &report["tensors"][0]["differing"]), (1, &json!(4)));
    assert_eq!(report["largest_difference"], "NaN");
}

#[test]
fn large_integers_are_compared_exactly() {
    let (status, report) = diff(vector(&[u64::MAX]), vector(&[u64::MAX - 1]), &[]);
    assert_eq!((status, &report["tensors"][0]["a"]), (1, &json!(u64::MAX)));
    let against_float = |n: i64| diff(vector(&[n]), vector(&[2_f64.powi(53)]), &["--atol", "0"]).0;
    assert_eq!([against_float(1 << 53), against_float((1 << 53) + 1)], [0, 1]);
    assert_eq!(diff(vector(&[-1_i64]), vector(&[u64::MAX]), &["--atol", "0"]).0, 1);
}

#[test]
fn dtypes_must_agree_unless_there_is_a_tolerance() {
    let status = |options: &[&str]| diff(vector(&[1.0_f32]), vector(&[1.0_f64]), options).0;
    assert_eq!([status(&[]), status(&["--atol", "0"])], [1, 0]);
}

#[test]
fn plain_values_keep_their_nans_and_take_the_tolerance() {
    let desk = Desk::new();
    for (name, rates) in
        [("a", [f64::NAN, 1.0]), ("b", [f64::NAN, 1.5]), ("c", [f64::INFINITY, 1.0])]
    {
        let mut dict = StateDict::new();
        dict.insert_value("rates", rates).unwrap();
        desk.save(name, &dict);
    }
    let status = |other, atol| desk.run(&["diff", "a", other, "--atol", atol]).status;
    assert_eq!(
        [status("a", "0"), status("b", "0.4"), status("b", "0.5"), status("c", "9")],
        [0, 1, 0, 1]
    );
}

#[test]
fn what_cannot_be_read_is_never_called_equal() {
    let desk = Desk::new();
    desk.with_unreadable("a", 1);
    desk.with_unreadable("b", 2);
    desk.save("real", &StateDict::from_iter([("net.w", vector(&[7_u8]))]));

    assert!(desk.trouble(&["diff", "a", "b"]).contains("`net.z`, a sparse tensor"));
    assert!(desk.trouble(&["diff", "a", "b", "--select", "net"]).contains("`z`"));
    assert!(desk.trouble(&["diff", "real", "a"]).contains("a: 1 key cannot be read"));
    let ran = desk.run(&["diff", "a", "b", "--ignore", "*.z"]);
    assert_eq!((ran.status, &*ran.out, &*ran.err), (0, "equal: 1 tensor\n", ""));
}

#[test]
fn data_inside_objects_is_trouble_until_it_is_left_out() {
    let (desk, file) = (Desk::new(), data("../reported/pt-whole-quantised.pt"));
    assert!(desk.trouble(&["diff", &file, &file]).contains("outside the state dict"));
    let options = ["diff", &file, &file, "--ignore", "*._packed_params"];
    assert_eq!(desk.ok(&options), "equal: 2 tensors\n");
}

#[test]
fn the_limit_counts_all_tensors_and_can_be_raised() {
    let desk = Desk::new();
    desk.save("a", &transformer());
    assert!(desk.trouble(&["diff", "a", "a", "--limit", "8KiB"]).contains("--limit"));
    desk.ok(&["diff", "a", "a", "--limit", "20KiB"]);
}

#[test]
fn select_applies_to_each_file_that_has_the_subtree() {
    let desk = Desk::new();
    for (name, rest) in [("a", 1_u8), ("b", 2)] {
        desk.save(
            name,
            &StateDict::from_iter([("net.w", vector(&[7_u8])), ("rest", vector(&[rest]))]),
        );
    }
    desk.ok(&["convert", "a", "net.pt", "--select", "net"]);

    let ran = desk.run(&["diff", "a", "b", "--select", "net"]);
    assert_eq!((ran.status, &*ran.out, &*ran.err), (0, "equal: 1 tensor\n", ""));
    for [a, b] in [["a", "net.pt"], ["net.pt", "a"]] {
        let ran = desk.run(&["diff", a, b, "--select", "net"]);
        assert_eq!((ran.status, &*ran.out), (0, "equal: 1 tensor\n"));
        assert!(ran.err.contains("net.pt has no `net`"), "{}", ran.err);
    }
    assert!(desk.trouble(&["diff", "a", "b", "--select", "nit"]).contains("nit"));
}

#[test]
fn a_prefix_needs_no_dot() {
    let desk = Desk::new();
    desk.save("a", &StateDict::from_iter([("module.emb", vector(&[7_u8]))]));
    desk.save("b", &StateDict::from_iter([("emb", vector(&[7_u8]))]));
    assert_eq!(desk.ok(&["diff", "a", "b", "--strip-prefix", "module"]), "equal: 1 tensor\n");
}

#[test]
fn each_key_of_a_tie_is_reported_for_what_it_holds() {
    let tied = |value: u8| {
        let mut dict = StateDict::from_iter([("x", vector(&[value]))]);
        ["y", "z"].into_iter().for_each(|alias| dict.tie(alias, "x").unwrap());
        dict
    };
    let (desk, mut b) = (Desk::new(), tied(2));
    b.insert("y", vector(&[1_u8]));
    desk.save("a", &tied(1));
    desk.save("b", &b);
    let (_, report) = desk.json(&["diff", "a", "b"]);
    let keys = report["tensors"].as_array().unwrap().iter().map(|it| it["key"].clone());
    assert_eq!((Value::from_iter(keys), &report["compared"]), (json!(["x", "z"]), &json!(3)));
}

#[test]
fn settings_are_shown_and_compared_where_both_sides_have_them() {
    #[derive(paramtree::DeviceResident)]
    struct Layer(paramtree::AnyTensor, usize);

    let desk = Desk::new();
    for heads in [8, 12] {
        let layers = [(); 3].map(|()| Layer(vector(&[1.0_f32]), heads));
        let mut dict = paramtree::DeviceResident::state_dict(&layers).unwrap();
        desk.save(&heads.to_string(), &dict);
        (0..3).for_each(|n| assert!(dict.remove_value(&format!("{n}.1"))));
        desk.save("bare", &dict);
    }
    assert!(desk.ok(&["inspect", "8"]).contains("setting: {0..2}.1 = 8"));
    let (status, report) = desk.json(&["diff", "8", "12"]);
    assert_eq!((status, &report["values"][0]["b"]), (1, &12.into()));
    desk.ok(&["diff", "8", "bare"]);
}

#[test]
fn a_setting_keeps_the_digits_that_were_written() {
    #[derive(paramtree::DeviceResident)]
    struct Narrow(paramtree::AnyTensor, f32, Option<u8>);
    #[derive(paramtree::DeviceResident)]
    struct Wide(paramtree::AnyTensor, f64, Option<u8>);

    use paramtree::DeviceResident;
    let desk = Desk::new();
    desk.save("narrow", &Narrow(vector(&[1.0_f32]), 0.1, None).state_dict().unwrap());
    desk.save("wide", &Wide(vector(&[1.0_f32]), 0.1, None).state_dict().unwrap());
    assert_eq!(desk.json(&["inspect", "narrow"]).1["settings"], json!({"1": 0.1, "2": null}));
    desk.ok(&["diff", "narrow", "wide"]);
}

#[test]
fn two_pytorch_files_differ_if_their_nesting_does() {
    let (desk, nested) = (Desk::new(), crate::common::data("pt-training.pt"));
    for (from, to) in
        [(&*nested, "copy.pt"), (&nested, "flat.safetensors"), ("flat.safetensors", "flat.pt")]
    {
        desk.ok(&["convert", from, to]);
        let ran = desk.run(&["diff", &nested, to]);
        assert_eq!(
            ran.out.contains("nesting differs") && ran.status == 1,
            to == "flat.pt",
            "{}",
            ran.out
        );
    }
}
