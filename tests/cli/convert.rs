use std::fs;

use paramtree::{DType, StateDict};

use crate::common::{Desk, data, transformer, vector};

#[test]
fn every_format_converts_to_every_other_and_stays_equal() {
    let desk = Desk::new();
    for from in ["pt-training.pt", "pt-legacy.pth", "np-compressed.npz", "hf-gpt2-sharded"] {
        for to in ["out.safetensors", "out.pt", "out.npz"] {
            desk.ok(&["convert", &data(from), to, "--force"]);
            desk.ok(&["diff", &data(from), to]);
        }
    }
}

#[test]
fn it_casts_renames_filters_and_shards() {
    let desk = Desk::new();
    desk.save("m.pt", &transformer());
    let options = "convert m.pt out/ --dtype bfloat16 --max-shard-size 1KB --rename h.*.fc.*=blocks.*.* \
        --add-prefix net. --ignore *.bias --transpose net.wte.weight";
    assert_eq!(desk.ok(&options.split(' ').collect::<Vec<_>>()), "wrote 14 tensors to out/\n");

    let dict = StateDict::scan(desk.path("out/model.safetensors.index.json")).unwrap();
    assert_eq!(dict["net.blocks.11.weight"].dtype(), DType::BF16);
    assert_eq!(dict["net.wte.weight"].shape(), [16, 64]);
}

#[test]
fn a_slip_in_the_target_or_a_renaming_writes_nothing() {
    let desk = Desk::new();
    desk.save("m.pt", &transformer());
    for target in ["m.pkl", "outdir"] {
        assert!(desk.trouble(&["convert", "m.pt", target]).contains("names no format"));
    }
    let refusal = desk.trouble(&["convert", "m.pt", "q.pt", "--rename", "nope.*=x.*"]);
    assert!(refusal.contains("changes no key"), "{refusal}");
    assert_eq!(desk.files().len(), 1);
}

#[test]
fn only_force_replaces_a_file_or_a_shard_set() {
    let (single, sharded) = (&[][..], &["--max-shard-size", "4KiB"][..]);
    for (first, second) in
        [(single, single), (single, sharded), (sharded, single), (sharded, sharded)]
    {
        let desk = Desk::new();
        desk.save("m.pt", &transformer());
        desk.ok(&[&["convert", "m.pt", "model.safetensors"], first].concat());
        let snapshot =
            || desk.files().iter().map(|name| fs::read(desk.path(name)).unwrap()).collect();
        let before: Vec<_> = snapshot();

        for target in ["model.safetensors", "model.safetensors.index.json", "."] {
            let refusal =
                desk.trouble(&[&["convert", "m.pt", target, "--dtype", "f16"], second].concat());
            assert!(refusal.contains("exists; pass --force"), "{refusal}");
            assert!(snapshot() == before);
        }
        desk.ok(&[&["convert", "m.pt", ".", "--dtype", "f16", "--force"], second].concat());
        assert_eq!(StateDict::scan(desk.path("")).unwrap()["wte.weight"].dtype(), DType::F16);
    }
}

#[test]
fn it_narrows_parameters_only_and_says_what_it_kept() {
    let (desk, mut model) = (Desk::new(), transformer());
    for key in ["step", "h.0.inv_freq", "h.1.inv_freq", "\x1b[2J.running_mean"] {
        model.insert(key, vector(&[1001_f32]));
    }
    desk.save("m.pt", &model);
    let ran = desk.run(&["convert", "m.pt", "a.pt", "--dtype", "bf16"]);
    let expected = "wrote 30 tensors to a.pt\n\
        kept the precision of 4 tensors (--dtype-for chooses otherwise):\n  \
        f32  \\u{1b}[2J.running_mean\n  f32  h.*.inv_freq (2)\n  f32  step\n";
    assert_eq!((ran.status, &*ran.out, &*ran.err), (0, expected, ""));
    let saved = StateDict::read(desk.path("a.pt")).unwrap();
    assert_eq!(saved["step"].to_bytes().unwrap(), 1001_f32.to_le_bytes());

    let choices = ["--dtype-for", "*=f16", "--dtype-for", "wte.*=f32"];
    let out = desk.ok(&[&["convert", "m.pt", "b.pt", "--dtype", "bf16"][..], &choices].concat());
    assert_eq!(out, "wrote 30 tensors to b.pt\n");
    let saved = StateDict::scan(desk.path("b.pt")).unwrap();
    assert_eq!(["step", "wte.weight"].map(|key| saved[key].dtype()), [DType::F16, DType::F32]);
    assert!(desk.trouble(&["convert", "m.pt", "c.pt", "--dtype-for", "x=f16"]).contains("`x`"));
}

#[test]
fn it_makes_folders_but_not_for_a_url_or_another_format() {
    let desk = Desk::new();
    desk.save("m.pt", &transformer());
    for target in ["ftp://host/x", "s3:/bucket/x/", "runs/s3://bucket/x.pt"] {
        assert!(desk.trouble(&["convert", "m.pt", target]).contains("URL"));
    }
    assert!(desk.trouble(&["convert", "m.pt", "new/m.keras"]).contains(".safetensors"));
    assert!(!desk.trouble(&["convert", "m.pt", "m.pt/m.pt"]).contains("--force"));
    assert_eq!(desk.files(), ["m.pt"]);
    desk.ok(&["convert", "m.pt", "new/deep/m.npz"]);
    desk.ok(&["diff", "m.pt", "new/deep/m.npz"]);
}

#[test]
fn force_does_not_replace_a_read_only_file() {
    let desk = Desk::new();
    desk.save("m.pt", &transformer());
    let mut permissions = desk.path("m.pt").metadata().unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(desk.path("m.pt"), permissions).unwrap();
    let refusal = desk.trouble(&["convert", "m.pt", "m.pt", "--dtype", "f16", "--force"]);
    assert!(refusal.contains("m.pt is read-only"), "{refusal}");
}

#[test]
fn ignore_leaves_out_what_cannot_be_read() {
    let desk = Desk::new();
    desk.with_unreadable("m.safetensors", 1);
    assert!(desk.trouble(&["convert", "m.safetensors", "out.pt"]).contains("`net.z`"));
    let out = desk.ok(&["convert", "m.safetensors", "out.pt", "--ignore", "net.z"]);
    assert_eq!(out, "wrote 1 tensor to out.pt\n");
}

#[test]
fn each_of_many_exact_renames_is_checked_without_a_scan_of_its_own() {
    const KEYS: usize = 2000;
    let desk = Desk::new();
    desk.save("m.pt", &(0..KEYS).map(|n| (format!("a{n}"), vector(&[1_u8]))).collect());
    let renames: Vec<_> = (0..KEYS).map(|n| format!("--rename=a{n}=b{n}")).collect();
    let mut arguments = vec!["convert", "m.pt", "out.pt"];
    arguments.extend(renames.iter().map(String::as_str));
    assert!(desk.trouble(&[&arguments[..], &["--rename=a7=c"]].concat()).contains("'a7=c'"));
    desk.ok(&arguments);
    assert!(StateDict::scan(desk.path("out.pt")).unwrap().keys().all(|key| key.starts_with('b')));
}

#[test]
fn options_that_leave_nothing_write_nothing() {
    let desk = Desk::new();
    desk.save("m.pt", &transformer());
    assert!(desk.trouble(&["convert", "m.pt", "out.pt", "--only", "bias"]).contains("whole key"));
    assert!(desk.trouble(&["convert", "m.pt", "out.pt", "--dtype", "i8"]).contains("bf16"));
    assert_eq!(desk.files(), ["m.pt"]);
}

#[cfg(unix)]
#[test]
fn ctrl_c_leaves_no_partial_file_and_keeps_the_earlier_one() {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    for (signal, options) in [(libc::SIGINT, &[][..]), (libc::SIGTERM, &["--max-shard-size", "1"])]
    {
        let desk = Desk::new();
        desk.sparse("in.safetensors", 4 << 30);
        desk.save("out.pt", &transformer());
        let earlier = fs::read(desk.path("out.pt")).unwrap();

        let convert = ["convert", "in.safetensors", "out.pt", "--force", "--dtype", "f8_e5m2"];
        let mut child = desk.command(&[&convert, options].concat()).spawn().unwrap();
        while !desk.files().iter().any(|name| name.ends_with(".tmp")) {
            assert_eq!(child.try_wait().unwrap(), None);
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        let kill = format!("kill -{signal} {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());

        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!(desk.files(), ["in.safetensors", "out.pt"]);
        assert!(fs::read(desk.path("out.pt")).unwrap() == earlier);
    }
}
