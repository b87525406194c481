//! Dividing tensors among shards, and the index that lists them.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::catalog::Stored;
use crate::error::{Bytes, Result, bail};
use crate::format::Format;
use crate::limits;

/// Fills shards in order. There is always one, and a tensor above the limit has its own.
pub(crate) fn split(tensors: &[Stored<'_>], max_bytes: Option<u64>) -> Vec<Range<usize>> {
    let max_bytes = max_bytes.unwrap_or(u64::MAX);
    let (mut parts, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (n, tensor) in tensors.iter().enumerate() {
        let len = tensor.byte_len() as u64;
        if n > start && bytes + len > max_bytes {
            parts.push(start..n);
            (start, bytes) = (n, 0);
        }
        bytes += len;
    }
    parts.push(start..tensors.len());
    parts
}

/// The text of the index, given each part's file name.
pub(crate) fn index(
    tensors: &[Stored<'_>],
    parts: &[Range<usize>],
    names: &[String],
    format: Format,
) -> Result<String> {
    let mut weight_map = BTreeMap::new();
    for (part, name) in parts.iter().zip(names) {
        for tensor in &tensors[part.clone()] {
            // Readers look up each key listed here, and a safetensors alias is only metadata.
            let listed = if format == Format::Safetensors { 1 } else { usize::MAX };
            weight_map.extend(tensor.keys().take(listed).map(|key| (key, name)));
        }
    }
    let total_size: u64 = tensors.iter().map(|tensor| tensor.byte_len() as u64).sum();
    let index =
        serde_json::json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
    let text = format!("{index:#}\n");
    if text.len() as u64 > limits::HEADER_BYTES {
        let (len, limit) = (Bytes(text.len() as u64), Bytes(limits::HEADER_BYTES));
        bail!(Limit, "the shard index takes {len}, and the limit is {limit}");
    }
    Ok(text)
}
