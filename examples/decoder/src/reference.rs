//! Checking a model against what `record.py` wrote down of Hugging Face's transformers.

use std::collections::HashMap;

use serde::Deserialize;

use crate::{Decoder, History, Tokenizer};

const TOLERANCE: f32 = 2e-3;

#[derive(Deserialize)]
struct Reference {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt: String,
    token_ids: Vec<u32>,
    top10: Vec<Logit>,
    greedy_ids: Vec<u32>,
    greedy_text: String,
}

#[derive(Deserialize)]
struct Logit {
    id: usize,
    logit: f32,
}

/// Panics unless the tokens and the logits are those that `json` has for the model called `name`.
pub fn check_against_reference(
    model: &impl Decoder,
    tokenizer: &Tokenizer,
    name: &str,
    json: &str,
) {
    let references: HashMap<String, Reference> = serde_json::from_str(json).unwrap();
    let cases = &references[name].cases;
    assert!(!cases.is_empty());

    for Case { prompt, token_ids, top10, greedy_ids, greedy_text } in cases {
        assert_eq!(tokenizer.encode(prompt.as_str(), true).unwrap().get_ids(), token_ids);

        let logits = model.forward(token_ids, &mut History::default()).unwrap();
        for &Logit { id, logit } in top10 {
            let ours = logits[id];
            assert!((ours - logit).abs() < TOLERANCE, "{prompt:?}: {id} has {ours}, not {logit}");
        }

        let added = model.generate(token_ids, greedy_ids.len()).unwrap();
        assert_eq!(&added, greedy_ids, "{prompt:?}");
        assert_eq!(&tokenizer.decode(&added, false).unwrap(), greedy_text);
    }
}
