//! A header, then a NUL and the data. The safetensors crate must read the same from the file.
#![no_main]

use std::fmt;

use paramtree::{Checkpoint, DType};
use paramtree_fuzz::{accepted, read};
use safetensors::SafeTensors;
use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};

/// Why we refuse a file that the crate takes: it lets the last of two keys win, knows nothing of
/// our records, and has no limit on shapes or keys.
const STRICTER: [&str; 6] =
    ["duplicate", "newer paramtree", ": the value `", "axes", "too large", "parts"];

struct CountKeys;

impl<'de> Visitor<'de> for CountKeys {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<usize, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry::<IgnoredAny, IgnoredAny>().transpose());
        entries.map(|entry| entry.map(|_| 1)).sum()
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut halves = input.splitn(2, |&byte| byte == 0);
    let header = halves.next().unwrap_or_default();
    let file = paramtree_fuzz::safetensors(header, halves.next().unwrap_or_default());
    let (ours, theirs) = (Checkpoint::from_bytes(file.clone()), SafeTensors::deserialize(&file));

    if let (Err(error), Ok(_)) = (&ours, &theirs) {
        // Serde also takes a list for a struct and a map for an enum, which the format does not.
        // A key that stands twice can show as any fault in the offsets.
        let keys = serde_json::Deserializer::from_slice(header).deserialize_map(CountKeys).ok();
        let is_canonical =
            serde_json::from_slice::<serde_json::Map<_, _>>(header).is_ok_and(|map| {
                keys == Some(map.len())
                    && map
                        .iter()
                        .all(|(key, info)| key == "__metadata__" || info["dtype"].is_string())
            });
        let message = error.to_string();
        assert!(!is_canonical || STRICTER.iter().any(|why| message.contains(why)), "{message}");
    }
    let Some(checkpoint) = accepted(ours) else { return };
    // The sizes of tensors that we pass over are not checked.
    if let (Err(error), 0) = (&theirs, checkpoint.skipped().len()) {
        panic!("only the safetensors crate refuses it: {error}");
    }
    let (Some(state), Ok(theirs)) = (read(&checkpoint), theirs) else { return };
    assert_eq!(state.len() - state.ties().count() + checkpoint.skipped().len(), theirs.len());
    for (key, view) in theirs.iter().filter(|(key, _)| checkpoint.skipped().all(|(k, _)| k != *key))
    {
        let tensor = &state[key];
        assert_eq!(tensor.dtype(), view.dtype().to_string().parse().unwrap());
        assert_eq!(tensor.shape(), view.shape());
        let highest = if tensor.dtype() == DType::Bool { 1 } else { u8::MAX };
        let data: Vec<_> = view.data().iter().map(|&byte| byte.min(highest)).collect();
        assert_eq!(tensor.to_bytes().unwrap(), data);
    }
});
