//! Checks the model against what Hugging Face's transformers computes. The tests download it:
//! `cargo test --release -p gpt2 -- --ignored`.

use decoder::{Pretrained, check_against_reference};

use crate::model::Gpt2;

#[test]
#[ignore = "downloads 353 MB"]
fn a_checkpoint_with_prefixed_keys_matches_transformers() {
    check("distilbert/distilgpt2", include_str!("../../../tests/data/gpt2-reference.json"));
}

#[test]
#[ignore = "downloads 548 MB"]
fn a_checkpoint_with_bare_keys_matches_transformers() {
    check("openai-community/gpt2", include_str!("../reference/gpt2.json"));
}

fn check(name: &str, json: &str) {
    let Pretrained { config, tokenizer, weights } = Pretrained::open(name).unwrap();
    let mut model = Gpt2::lazy(&config).unwrap();
    model.load_pretrained(&weights).unwrap();
    check_against_reference(&model, &tokenizer, name, json);
}
