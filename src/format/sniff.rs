//! Telling what a file is from its first bytes.

use super::{flax, hdf5, onnx};
use crate::error::{Result, bail};
use crate::store::Input;
use crate::store::index::without_bom;

/// What a file starts like.
#[derive(Debug, PartialEq)]
pub(super) enum Content {
    Safetensors,
    Zip,
    TorchLegacy,
    Npy,
    Gguf,
    Hdf5,
    Flax,
    Onnx,
    Pickle,
    Tar,
    Gzip,
    Json,
}

pub(super) const NPY_MAGIC: &[u8] = b"\x93NUMPY";

/// The ten-byte integer that a legacy `torch.save` file pickles first.
const TORCH_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// The same as a whole pickle of protocol 1, which has no header and writes it in digits.
const TORCH_MAGIC_DIGITS: &[u8] = b"L119547037146038801333356L\n.";

/// Whether `head` is the start of a legacy `torch.save` file.
pub(super) fn is_torch_legacy(head: &[u8]) -> bool {
    matches!(head, [0x80, 2..=5, ..]) && contains(&head[..head.len().min(32)], TORCH_MAGIC)
        || head.starts_with(TORCH_MAGIC_DIGITS)
}

/// The module of the classes in the index of a distributed checkpoint, which is a pickle.
const DCP_MODULE: &[u8] = b"torch.distributed.checkpoint";

/// Protocol 1 has no header, but starts with a container or a class, and puts that in its memo.
fn is_pickle(head: &[u8]) -> bool {
    let memo = match head {
        [0x80, 2..=5, ..] => return true,
        [b'}' | b']', rest @ ..] => Some(rest),
        [b'c', rest @ ..] => rest.splitn(3, |&byte| byte == b'\n').nth(2),
        _ => None,
    };
    matches!(memo, Some([b'q', 0 | 1, ..]))
}

/// Recognises a file that can be read, or says what else it is and what to do about it.
pub(super) fn content(input: &Input) -> Result<Content> {
    let head = input.read_up_to(0, 512)?;
    let text = without_bom(&head).trim_ascii_start();
    Ok(match head[..] {
        // Safetensors has no magic, and its header's length can look like any other's. So it goes first.
        [_, _, _, _, 0, 0, 0, 0, b'{' | b' ' | b'\t' | b'\r' | b'\n', ..] => Content::Safetensors,
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Content::Zip,
        _ if is_torch_legacy(&head) => Content::TorchLegacy,
        _ if head.starts_with(NPY_MAGIC) => Content::Npy,
        [b'G', b'G', b'U', b'F', ..] => Content::Gguf,
        _ if head.get(257..262) == Some(b"ustar") => Content::Tar,
        [0x1f, 0x8b, 8, ..] => Content::Gzip,
        _ if is_pickle(&head) && !contains(&head, DCP_MODULE) => Content::Pickle,
        _ if onnx::starts(&head) => Content::Onnx,
        _ if flax::starts(&head) => Content::Flax,
        _ if hdf5::is_hdf5(input, &head)? => Content::Hdf5,
        _ if text.starts_with(b"{") && !head.contains(&0) => Content::Json,
        _ => match foreign(&head, text) {
            Some(advice) => bail!(Format, "{advice}"),
            None if head.get(8) == Some(&b'{') && !is_text(&head[..8]) => Content::Safetensors,
            None if head.len() < 16 => {
                bail!(Format, "the file is truncated: it has only {} bytes", head.len())
            }
            None => bail!(
                Format,
                "this is no checkpoint of a known format: it starts with \"{}\"",
                head[..16].escape_ascii()
            ),
        },
    })
}

fn foreign(head: &[u8], text: &[u8]) -> Option<&'static str> {
    Some(match head {
        [] => "the file is empty; download or save it again",
        _ if text.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the file that it points to; run `git lfs pull`"
        }
        _ if matches!(text, [b'<', b'!' | b'?' | b'a'..=b'z' | b'A'..=b'Z', ..])
            && !head.contains(&0) =>
        {
            "this is an HTML or XML page, not a checkpoint; the download probably met an error or \
             a login page, so fetch the raw file again"
        }
        _ if text.starts_with(b"```") => {
            "this is text in a Markdown code fence; if it is a shard index, remove the ``` lines"
        }
        [0xff, 0xfe, _, 0, ..] | [0xfe, 0xff, 0, ..] if head.get(4..8) != Some(&[0; 4]) => {
            "this is UTF-16 text; if it is a shard index, save it as UTF-8"
        }
        [0x80, 2..=5, ..] if contains(head, DCP_MODULE) => {
            "this is the index of a distributed checkpoint (DCP); open the folder in which it is `.metadata`"
        }
        _ if head.starts_with(b"(dp") || head.starts_with(b"(lp") => {
            "this is a pickle of protocol 0, which cannot be read; save it again with `protocol=4`"
        }
        _ => return None,
    })
}

fn is_text(bytes: &[u8]) -> bool {
    without_bom(bytes).iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
}

pub(super) fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sniff(head: &[u8]) -> Result<Content> {
        content(&Input::from_bytes(head.to_vec()))
    }

    #[test]
    fn a_header_length_is_never_taken_for_magic() {
        for start in [b"\x80\x02\0\0", b"PK\x03\x04", b"{\0\0\0", b"<h\0\0", b"\x08\x03\x12\0"] {
            let head = [start, &b"\0\0\0\0{\"a\":"[..]].concat();
            assert_eq!(sniff(&head).unwrap(), Content::Safetensors);
        }
    }

    #[test]
    fn foreign_files_are_named() {
        let cases: [(&[u8], &str); 10] = [
            (b"", "empty"),
            (b"```json\n{\"weight_map\": {}}\n```", "code fence"),
            (b"index = {\"weight_map\": {}}", "starts with \"index = {"),
            (b"\x40\0\0", "truncated"),
            (b"\xef\xbb\xbf\n<!DOCTYPE html>", "HTML"),
            (b"<?xml version=\"1.0\"?><Error>", "XML"),
            (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
            (b"\xff\xfe{\0\"\0a\0", "UTF-16"),
            (b"(dp0\nVweights\np1\n", "protocol 0"),
            (b"Entry not found, sorry", "starts with \"Entry not found,\""),
        ];
        for (head, expected) in cases {
            let message = sniff(head).unwrap_err().to_string();
            assert!(message.contains(expected), "{expected}: {message}");
        }
    }
}
