use serde_json::json;

use crate::common::{Desk, transformer};

fn desk() -> Desk {
    let desk = Desk::new();
    desk.save("m", &transformer());
    desk
}

#[test]
fn layers_stay_whole_and_in_order_and_ties_stay_together() {
    // The first budget has room for the weight of `h.2`, but not for its bias.
    let plan = ["plan", "m", "--budget", "cuda:0=7700", "--budget", "1=10KiB,cpu=1KiB", "--disk"];
    let expected = "\
device   weights    budget  used            parts
cuda:0   6.5 KiB   7.5 KiB   86%  ██████▉   wte, lm_head, h.{0..1}
cuda:1  10.0 KiB  10.0 KiB  100%  ████████  h.{2..9}
cpu          0 B   1.0 KiB    0%            (nothing)
disk     2.5 KiB                            h.{10..11}
";
    assert_eq!(desk().ok(&plan), expected);
    let map = desk().json(&plan).1;
    assert_eq!(
        [&map["lm_head"], &map["h.9"], &map["h.10"]],
        [&json!(0), &json!(1), &json!("disk")]
    );
}

#[test]
fn balance_and_dtype_change_the_plan() {
    let plan = |options: &[&str]| {
        desk().json(&[&["plan", "m", "--budget", "0=16KiB,1=16KiB"], options].concat()).1
    };
    assert_eq!(plan(&[])["h.8"], 0);
    assert_eq!(plan(&["--balance"])["h.8"], 1);
    assert_eq!(plan(&["--dtype", "bf16"]), json!({"": 0}));
}

#[test]
fn a_budget_that_is_short_or_misspelt_says_what_to_do() {
    assert!(desk().trouble(&["plan", "m", "--budget", "cpu=5KiB"]).contains("--disk"));
    assert!(desk().trouble(&["plan", "m", "--budget", "cuda:0"]).contains("cuda:0=10GiB"));
    assert!(desk().trouble(&["plan", "m", "--budget", "cpu=lots"]).contains("not a size"));
}

#[test]
fn both_halves_of_a_model_are_planned_with_the_embedding_that_they_share() {
    let (desk, weight) = (Desk::new(), paramtree::Tensor::<f32>::zeros(vec![1024]).unwrap());
    let keys = ["shared.weight", "encoder.fc.weight", "decoder.fc.weight"];
    desk.save("t5/", &paramtree::StateDict::from_iter(keys.map(|key| (key, weight.clone()))));
    std::fs::write(desk.path("t5/config.json"), r#"{"model_type": "t5"}"#).unwrap();
    let (_, map) = desk.json(&["plan", "t5", "--budget", "0=4KiB,cpu=1GB"]);
    let placement = paramtree::Placement::from_json(&map.to_string()).unwrap();
    for half in ["encoder", "decoder"] {
        let alias = format!("{half}.embed_tokens.weight");
        assert_eq!(placement.locate(&alias), placement.locate("shared.weight"), "{map}");
    }
}

#[test]
fn a_head_that_only_the_config_ties_is_planned_and_derived() {
    let (desk, mut dict) = (Desk::new(), transformer());
    dict.remove("lm_head.weight");
    desk.save("lm/", &dict);
    for is_tied in [true, false] {
        let config = json!({"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": is_tied});
        // As Python writes a float that is not finite.
        let config = config.to_string().replacen('{', r#"{"time_step_limit": [0, Infinity],"#, 1);
        std::fs::write(desk.path("lm/config.json"), config).unwrap();
        let (_, map) = desk.json(&["plan", "lm", "--budget", "0=8KiB,cpu=1GB"]);
        assert_eq!(map["lm_head"] == map["wte"], is_tied, "{map}");
        assert_eq!(
            desk.ok(&["derive", "lm"]).contains(r#"tie("lm_head.weight", "wte.weight")"#),
            is_tied
        );
    }

    // BERT's head has other names.
    for key in ["cls.predictions.bias", "cls.predictions.transform.dense.weight"] {
        dict.insert(key, dict["wte.weight"].clone());
    }
    desk.save("bert/", &dict);
    let config = json!({"architectures": ["BertLMHeadModel"], "model_type": "bert"});
    std::fs::write(desk.path("bert/config.json"), config.to_string()).unwrap();
    let code = desk.ok(&["derive", "bert"]);
    assert!(code.contains(r#""cls.predictions.decoder.weight", "wte.weight""#), "{code}");
    assert!(code.contains("decoder.bias") && !code.contains("lm_head"), "{code}");
}
