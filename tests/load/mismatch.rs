//! The one error, and its cures.

use paramtree::{DeviceResident, ErrorKind, Load, StateDict};

use crate::common::*;

fn message(mut model: StateDict, load: impl Into<Load>) -> String {
    failure(ErrorKind::Mismatch, model.load(load))
}

fn vectors(keys: impl IntoIterator<Item = impl AsRef<str>>) -> StateDict {
    dict(keys.into_iter().map(|key| (key, &[2][..])))
}

fn layers(keys: &[&str]) -> StateDict {
    vectors((0..12).flat_map(|n| keys.iter().map(move |key| key.replace('#', &n.to_string()))))
}

/// The first cure, without its comment.
fn cure(model: StateDict, load: impl Into<Load>) -> String {
    let message = message(model, load);
    let first = message.lines().skip_while(|line| !line.contains("try")).nth(1).unwrap();
    first.trim().split(" //").next().unwrap().into()
}

#[test]
fn one_error_lists_all_that_is_wrong() {
    let mut model = layers(&["h.#.weight", "h.#.norm"]);
    model.extend(dict([("embed", &[5, 2][..]), ("head", &[4, 2])]));
    let mut stored = layers(&["h.#.weight", "h.#.attn.mask"]);
    stored.extend(dict([("embed", &[6, 2][..]), ("head", &[2, 4])]));
    stored.remove("h.7.attn.mask");
    let expected = r#"the state dict does not fit the model
  missing from the checkpoint (12):
    `h.{0..11}.norm`
  unused by the model (11):
    `h.{0..6,8..11}.attn.mask`
  mismatched (2):
    `embed`: stored with shape [6, 2], and the model has [5, 2]
    `head`: stored with shape [2, 4], and the model has [4, 2]
  try, on `Load::new(..)`:
    .transpose("head") // square matrices beside them may need it too
    .ignore("h.*.attn.mask") // if the model does not need them
    .allow_missing("h.*.norm") // to leave them as they are"#;
    assert_eq!(message(model, stored), expected);
}

#[test]
fn keys_are_sorted_with_their_indices_as_numbers() {
    let message = message(StateDict::new(), vectors(["z", "h.10.b", "a", "h.9.c"]));
    assert_says(&message, &["`a`, `h.9.c`, `h.10.b`, `z`"]);
}

#[test]
fn a_key_that_is_stored_but_unreadable_is_not_called_missing() {
    let file = File::with_unreadable_tensor();
    let unknown = message(vectors(["z"]), Load::new(&file).select("m"));
    assert_says(&unknown, &["`z`: its place holds a `sparse tensor`"]);
    assert!(!unknown.contains("missing"), "{unknown}");
    let object =
        message(vectors(["w"]), Load::new(published("pt-foreign-values.pt")).select("args"));
    assert_says(&object, &["`w`: its place holds a `argparse.Namespace`"]);
}

#[test]
fn a_thousand_unlike_keys_fit_on_a_screen() {
    let keys = |stem: &'static str| (0..1000).map(move |n| format!("{stem}{n}.p{}", n * 7919));
    let (mut model, mut stored) = (vectors(keys("ours")), vectors(keys("theirs")));
    model.extend(vectors(keys("both")));
    stored.extend(dict(keys("both").map(|key| (key, &[3][..]))));
    let message = message(model, stored);
    assert!(message.lines().count() <= 24, "{message}");
    assert!(message.lines().all(|line| line.len() <= 80), "{message}");
    assert_says(&message, &["checkpoint (1000)", "model (1000)", "mismatched (1000)", " more"]);
}

#[test]
fn a_wrapper_prefix_is_recognised() {
    for (name, prefix) in [("pt-data-parallel.pth", "module."), ("pt-compiled.pt", "_orig_mod.")] {
        let model = StateDict::scan(Load::new(published(name)).strip_prefix(prefix)).unwrap();
        let message = message(model, published(name));
        let cure =
            format!(".strip_prefix({prefix:?}) // every key in the file starts with `{prefix}`");
        assert!(message.contains(name) && message.ends_with(&cure), "{message}");
    }
}

#[test]
fn a_model_inside_a_training_checkpoint_is_recognised() {
    for (name, path) in [("pt-training.pt", "model"), ("pt-lightning-like.ckpt", "state_dict.net")]
    {
        let model = StateDict::scan(Load::new(published(name)).select(path)).unwrap();
        assert_eq!(cure(model, published(name)), format!(".select({path:?})"));
    }
}

#[test]
fn other_names_for_the_same_tensors_are_recognised() {
    for (ours, theirs, expected) in [
        ("bert.h.#.w", "h.#.w", r#".add_prefix("bert.")"#),
        ("blocks.#.w", "h.#.w", r#".rename("h.*", "blocks.*")"#),
        ("h.#.w", "h.#._orig_mod.w", r#".rename("*._orig_mod.*", "*.*")"#),
        ("h.#.norm.weight", "h.#.norm.gamma", r#".rename("*.gamma", "*.weight")"#),
        ("h.#.wieght", "h.#.weight", r#".rename("*.weight", "*.wieght")"#),
        ("embeding", "embedding", r#".rename("embedding", "embeding")"#),
    ] {
        assert_eq!(cure(layers(&[ours]), layers(&[theirs])), expected);
    }
}

#[test]
fn cures_build_on_one_another() {
    let model = layers(&["h.#.ln.weight", "h.#.ln.bias", "h.#.fc.weight", "h.#.fc.bias"]);
    let keys = ["m.h.#.ln.gamma", "m.h.#.ln.beta", "m.h.#.fc.weight", "m.h.#.fc.bias"];
    let message = message(model.clone(), layers(&keys));
    let cures = [
        r#".strip_prefix("m.")"#,
        r#".rename("*.gamma", "*.weight")"#,
        r#".rename("*.beta", "*.bias")"#,
    ];
    assert_says(&message, &cures);
    assert!(!message.contains(".ignore") && !message.contains(".allow"), "{message}");
}

#[test]
fn no_cure_harms_a_key_that_fits() {
    let model = layers(&["h.#.a.gamma", "h.#.b.weight"]);
    let stored = layers(&["h.#.a.gamma", "h.#.b.gamma"]);
    assert_eq!(cure(model, stored), r#".rename("h.*.b.gamma", "h.*.b.weight")"#);

    let stored = layers(&["h.#.rope.inv_freq", "h.#.inv_freq"]);
    assert_eq!(cure(layers(&["h.#.rope.inv_freq"]), stored), r#".allow_unused("h.*.inv_freq")"#);
}

#[test]
fn another_tensor_is_not_taken_for_a_misspelling() {
    for (ours, theirs) in [
        ("h.1.w", "h.2.w"),
        ("fc1.w", "fc2.w"),
        ("ln.weight", "ln.bias"),
        ("q_proj.w", "k_proj.w"),
        ("fc.weight", "fc.qweight"),
        ("fc.weight", "fc.weight_v"),
        ("fc.weight", "fc.lora_A.weight"),
    ] {
        let message = message(vectors([ours, "embed"]), vectors([theirs, "embed"]));
        assert!(!message.contains("try"), "{message}");
    }
}

#[test]
fn no_cure_drops_what_changes_the_result() {
    let deep = |count: usize| {
        let keys =
            ["q", "k", "v", "o"].map(|name| (0..count).map(move |n| format!("model.{n}.{name}")));
        vectors(keys.into_iter().flatten())
    };
    let beside = |key| (layers(&["h.#.weight"]), layers(&["h.#.weight", key]));
    let normed = layers(&["h.#.bias", "h.#.weight_g", "h.#.weight_v"]);
    for ((model, stored), cause) in [
        ((layers(&["h.#.bias", "h.#.weight"]), normed), "PyTorch computes a weight"),
        (beside("h.#.weight_mask"), "PyTorch computes a weight"),
        (beside("h.#.weight_scale_inv"), "quantised"),
        (beside("h.#.lora_B.weight"), "adapter"),
        (beside("h.#.bias"), "results may depend"),
        (beside("cls"), "results may depend"),
        (beside("lm_head.weight"), "results may depend"),
        ((deep(10), deep(12)), "12 items in the checkpoint and 10 in the model"),
        ((deep(12), deep(10)), "10 items in the checkpoint and 12 in the model"),
    ] {
        let message = message(model, stored);
        assert!(message.contains(cause) && !message.contains("try"), "{message}");
    }
}

#[test]
fn a_cure_for_spare_keys_covers_no_needed_one() {
    let stored = layers(&["h.#.w", "h.#.attn.mask", "pooler.w", "h.#.w_scale"]);
    let expected = r#".ignore("h.*.attn.mask").ignore("pooler.w")"#;
    assert_eq!(cure(layers(&["h.#.w"]), stored), expected);
}

#[test]
fn a_needed_key_that_was_ignored_is_pointed_out() {
    let message = message(vectors(["a.bias"]), Load::new(vectors(["a.bias"])).ignore("*.bias"));
    assert_says(&message, &["stop ignoring `a.bias`"]);
}

#[test]
fn hostile_keys_stay_short_text() {
    let message = message(StateDict::new(), vectors(["\x1b[2J\nboo".into(), "x".repeat(100_000)]));
    assert!(!message.contains(['\x1b']) && !message.contains("\nboo"), "{message}");
    assert!(message.len() < 1000, "{message}");
}

#[test]
fn cures_know_every_path_of_a_tie() {
    let mut model = vectors(["embed.w", "mix.w"]);
    model.tie("head.w", "embed.w").unwrap();
    for (keys, expected) in [
        (&["module.embed.w", "module.mix.w", "module.head.w"][..], r#".strip_prefix("module.")"#),
        (&["module.head.w", "module.mix.w"], r#".strip_prefix("module.")"#),
        (&["model.embed.w", "model.mix.w", "model.head.w", "rng"], r#".select("model")"#),
    ] {
        let message = message(model.clone(), vectors(keys));
        assert!(message.lines().last().unwrap().trim().starts_with(expected), "{message}");
    }
    let load = Load::new(vectors(["m.embed.w", "m.mix.w", "m.head.w"])).allow_missing("head.*");
    assert!(!message(model.clone(), load).contains(".ignore"));
    let load = Load::new(vectors(["head.w", "mix.w"])).ignore("head.*");
    assert_says(&message(model, load), &["stop ignoring `head.w`"]);
}

#[test]
fn no_cure_amounts_to_loading_nothing() {
    let unnamed = message(layers(&["h.#.w"]), layers(&["arr_#"]));
    assert_says(&unnamed, &["no names", ".rename_with(..)"]);
    let empty = message(StateDict::new(), layers(&["#.w"]));
    assert_says(&empty, &["needs its length"]);

    let file = File::new("npz");
    std::fs::write(&file, deflated_npz(&npy("|O", false, &[1], &[0; 8]), 0)).unwrap();
    let pickled = message(vectors(["embed"]), &file);
    assert_says(&pickled, &["`w` is a `NumPy array of pickled Python objects`"]);
    for message in [unnamed, empty, pickled] {
        assert!(!message.contains(".ignore") && !message.contains(".allow"), "{message}");
    }
}

#[test]
fn one_shard_points_to_its_index() {
    let (folder, model) = (tempfile::tempdir().unwrap(), vectors(["a", "b"]));
    model.save(paramtree::Save::new(&folder).max_shard_bytes(8).sync(false)).unwrap();
    let message = message(model, folder.path().join("model-00001-of-00002.safetensors"));
    assert!(message.ends_with("load `model.safetensors.index.json` or its folder"), "{message}");
}

#[test]
fn a_list_of_another_length_is_pointed_out_and_its_keys_paste_as_a_pattern() {
    let (mut six, twelve) = (vectors((0..6).map(|n| format!("h.{n}.w"))), layers(&["h.#.w"]));
    let expected = ["`h` has 12 items in the checkpoint and 6 in the model", "`h.{6..11}.w`"];
    assert_says(&message(six.clone(), &twelve), &expected);
    assert_says(&message(twelve.clone(), &six), &["6 items in the checkpoint and 12 in"]);
    assert_eq!(six.load(Load::new(&twelve).ignore("h.{6..11}.w")).unwrap().ignored().len(), 6);
}

#[test]
fn a_selection_drops_no_adapter_and_names_its_rivals() {
    let adapted = message(vectors(["a.w"]), vectors(["model.a.w", "lora.a.lora_A.w"]));
    assert!(adapted.contains("adapter") && !adapted.contains(".select"), "{adapted}");
    assert_says(
        &message(vectors(["a.w"]), vectors(["model.a.w", "ema.a.w"])),
        &["`model.`", "`ema.`"],
    );
    assert_says(&message(vectors(["a.weight"]), vectors(["a.kernel"])), &["`transpose`"]);
}
