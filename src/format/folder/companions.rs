//! The files that make weights a model: its config, its tokenizer and its own code.

use std::collections::BTreeMap;
use std::io;

use serde_json::Value;

use super::config;
use crate::catalog::Stored;
use crate::dtype::DType;
use crate::engine::heartbeat;
use crate::error::{CheckpointLeft, Quoted, Result, bail, err};
use crate::store::{StorePath, Target};

/// A folder may also hold keys and data, so only files with these names are a model's.
const USUAL: [&str; 24] = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "normalizer.json",
    "tekken.json",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "chat_template.json",
    "chat_template.jinja",
];

/// And those that end like this.
const OF_TOKENIZERS: [&str; 6] = [".jinja", ".tiktoken", ".spm", ".bpe", ".codes", "vocab.json"];

const OF_QUANTIZERS: [&str; 3] =
    ["hf_quant_config.json", "quantize_config.json", "quantization_config.json"];

/// The files that are still to be written to a folder, with their bytes.
#[derive(Default)]
pub(crate) struct Companions(Vec<(StorePath, Vec<u8>)>);

impl Companions {
    /// Reads those of the folder `from`, for `tensors` that are about to be saved as `target` in
    /// the folder `to`. With `is_expanded`, those are the real values of quantised weights.
    pub fn gather(
        from: &StorePath,
        (to, target): (&StorePath, &Target),
        tensors: &[Stored<'_>],
        is_expanded: bool,
    ) -> Result<Self> {
        let mut files = Vec::new();
        for file in candidates(from, is_expanded)? {
            let (name, mut bytes) = (file.name(), file.read()?);
            if name == "config.json" {
                bytes = revised(bytes, main_dtype(tensors), is_expanded)?;
            }
            let copy = to.join(&name);
            match copy.is_file().then(|| copy.read()).transpose()? {
                Some(present) if present == bytes => {}
                Some(_) if !target.may_replace => {
                    return Err(io::Error::new(
                        io::ErrorKind::AlreadyExists,
                        format!("{copy} exists"),
                    )
                    .into());
                }
                _ => files.push((copy, bytes)),
            }
        }
        from.confirm(Ok(Self(files)))
    }

    /// The weights are in place by now, so it is too late to cancel.
    pub fn write(&self, like: &Target) -> Result<()> {
        let write = |(path, bytes): &(StorePath, Vec<u8>)| {
            let name = path.name();
            path.write(like, bytes.len() as u64, &mut |out| Ok(out.write_all(bytes)?))
                .map_err(|error| error.context(format_args!("cannot write {}", Quoted(&name))))
        };
        let written = heartbeat::apart(|| self.0.iter().try_for_each(write));
        written.map_err(|error| error.leaving(CheckpointLeft::New))
    }
}

fn candidates(folder: &StorePath, is_expanded: bool) -> Result<Vec<StorePath>> {
    if !folder.is_folder() {
        bail!(InvalidInput, "{folder} is no folder to take a model's files from");
    }
    let mut files = match folder.list() {
        // A web server lists nothing.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::Unsupported) =>
        {
            USUAL.iter().chain(&OF_QUANTIZERS).map(|name| folder.join(name)).collect()
        }
        listed => listed?,
    };
    // A config names the model's own code in its `auto_map`.
    let is_config = |name: &str| name.ends_with("config.json") && USUAL.contains(&name);
    let mut has_code = false;
    if files.iter().any(|file| file.name().ends_with(".py")) {
        for config in files.iter().filter(|file| is_config(&file.name()) && file.is_file()) {
            has_code |= String::from_utf8_lossy(&config.read()?).contains("\"auto_map\"");
        }
    }
    files.retain(|file| {
        let name = file.name();
        let belongs = USUAL.contains(&&*name)
            || OF_TOKENIZERS.iter().any(|ending| name.ends_with(ending))
            || (OF_QUANTIZERS.contains(&&*name) && !is_expanded)
            || (name.ends_with(".py") && has_code);
        belongs && !name.starts_with('.') && file.is_file()
    });
    Ok(files)
}

/// The float type that most elements have, if transformers computes in it.
fn main_dtype(tensors: &[Stored<'_>]) -> Option<&'static str> {
    let mut elements = BTreeMap::<_, usize>::new();
    for tensor in tensors {
        if matches!(tensor.dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64) {
            *elements.entry(tensor.dtype.torch_name()).or_default() +=
                tensor.shape.iter().product::<usize>();
        }
    }
    elements.into_iter().max_by_key(|&(_, count)| count)?.0
}

/// A config that is true of the new weights. One that is so already keeps every byte.
fn revised(bytes: Vec<u8>, dtype: Option<&str>, is_expanded: bool) -> Result<Vec<u8>> {
    let old =
        config::parse(&bytes).map_err(|it| err!(Format, "`config.json` is not JSON: {it}"))?;
    let mut new = old.clone();
    revise(&mut new, dtype, is_expanded);
    if let Some(config) = new.as_object_mut() {
        // The copy has the usual name.
        config.remove("transformers_weights");
    }
    Ok(if new == old { bytes } else { config::print(&new).into() })
}

/// A model of several parts has a config for each, under a name such as `text_config`.
fn revise(config: &mut Value, dtype: Option<&str>, is_expanded: bool) {
    let Some(fields) = config.as_object_mut() else { return };
    if is_expanded {
        fields.retain(|name, _| !["quantization_config", "compression_config"].contains(&&**name));
    }
    for (name, value) in fields {
        match (&**name, dtype) {
            ("dtype" | "torch_dtype", Some(dtype)) if value.is_string() => *value = dtype.into(),
            ("quantization_config" | "compression_config", _) => {}
            _ if name.ends_with("_config") => revise(value, dtype, is_expanded),
            _ => {}
        }
    }
}
