//! Which weights transformers, diffusers and PEFT load from a folder.

use std::path::Path;

use super::config::Config;
use crate::error::Result;
use crate::format::distributed::NATIVE_INDEX;
use crate::format::distributed::ranks::MANIFEST;
use crate::store::index::check_relative;
use crate::store::{Index, StorePath};

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Transformers,
    Diffusers,
    Peft,
}

impl Tool {
    /// The stem and the extension of each name that it saves under, the preferred one first.
    fn files(self) -> [(&'static str, &'static str); 2] {
        let stems = match self {
            Self::Transformers => ["model", "pytorch_model"],
            Self::Diffusers => ["diffusion_pytorch_model"; 2],
            Self::Peft => ["adapter_model"; 2],
        };
        [(stems[0], "safetensors"), (stems[1], "bin")]
    }

    /// The files and indexes that it looks for, in order. A variant is the `fp16` of
    /// `model.fp16.safetensors`.
    fn names(self, variant: Option<&str>) -> Vec<String> {
        let forms = |(stem, extension): (&str, &str)| {
            let dotted = variant.map(|variant| format!(".{variant}")).unwrap_or_default();
            let file = format!("{stem}{dotted}.{extension}");
            let mut forms = vec![file.clone(), format!("{stem}.{extension}.index{dotted}.json")];
            forms.extend(variant.map(|_| format!("{file}.index.json")));
            // diffusers leaves the single file behind when it saves shards, and loads the shards.
            if self == Self::Diffusers {
                forms.reverse();
            }
            forms
        };
        self.files().into_iter().flat_map(forms).collect()
    }

    /// The tool that looks for a file or an index called `name`, and the variant in the name.
    fn of(name: &str) -> Option<(Self, Option<&str>)> {
        let mut parts = name.split('.');
        let stem = parts.next()?;
        let variant = parts.find(|it| !["safetensors", "bin", "index", "json"].contains(it));
        let mut tools = [Self::Transformers, Self::Diffusers, Self::Peft].into_iter();
        let tool = tools.find(|tool| tool.files().iter().any(|&(own, _)| own == stem))?;
        tool.names(variant).iter().any(|it| it == name).then_some((tool, variant))
    }
}

impl Config {
    /// The names of a whole model, in the order in which they are tried.
    fn model_names(&self, variant: Option<&str>) -> Vec<String> {
        let mut tools = [Tool::Transformers, Tool::Diffusers];
        if self.diffusers_version.is_some() {
            tools.reverse();
        }
        tools.into_iter().flat_map(|tool| tool.names(variant)).collect()
    }
}

fn first_present(folder: &StorePath, names: impl IntoIterator<Item = String>) -> Option<StorePath> {
    names.into_iter().map(|name| folder.join(name)).find(StorePath::is_present)
}

/// What a tool would load from `folder` if it were given no options.
pub(crate) fn weights(folder: &StorePath) -> Result<Option<StorePath>> {
    let (config, manifest) = (Config::read(folder)?, folder.join(MANIFEST));
    if manifest.is_present() {
        return Ok(Some(manifest));
    }
    let names = config.model_names(None).into_iter().chain(Tool::Peft.names(None));
    // Other programs keep files of that name too.
    let distributed = || {
        let has_parts = || {
            folder.list().map_or(true, |all| all.iter().any(|it| it.name().ends_with(".distcp")))
        };
        Some(folder.join(NATIVE_INDEX)).filter(|index| index.is_file() && has_parts())
    };
    Ok(config.named_weights(folder)?.or_else(|| first_present(folder, names)).or_else(distributed))
}

/// The same for a tool that is asked for `variant`.
pub(super) fn variant_weights(folder: &StorePath, variant: &str) -> Result<Option<StorePath>> {
    check_relative(folder, variant)?;
    let names = [Config::read(folder)?.model_names(Some(variant)), Tool::Peft.names(Some(variant))];
    Ok(first_present(folder, names.concat()))
}

/// The one that a tool would load, if all of `names` are forms of one variant of its weights.
pub(super) fn only_variant(folder: &StorePath, names: &[String]) -> Option<StorePath> {
    let (tool, variant) = Tool::of(names.first()?)?;
    let forms = tool.names(variant);
    names.iter().all(|name| forms.contains(name)).then(|| first_present(folder, forms))?
}

/// The other weights that a load of the folder would take, once a save has written `file` there,
/// whole or as shards. `file` is the single file's path in both cases.
///
/// Only a name that a tool looks for stands for the folder's model, so no other can be shadowed:
/// `step-200.safetensors` and `optimizer.pt` may lie beside anything. The folder is not listed.
/// `is_coming` tells whether an earlier save is about to write a file.
pub(crate) fn shadowing(
    file: &StorePath,
    is_coming: impl Fn(&Path) -> bool,
) -> Result<Option<StorePath>> {
    let (folder, name) = (&file.parent(), file.name());
    // The save replaces both forms.
    let is_own = |path: &StorePath| {
        path == file || Index::names_for(file.as_path()).iter().any(|it| it == path.as_path())
    };
    let names = match Tool::of(&name) {
        None => return Ok(None),
        Some((Tool::Transformers | Tool::Diffusers, None)) => {
            let (config, manifest) = (Config::read(folder)?, Some(folder.join(MANIFEST)));
            if let Some(named) =
                manifest.filter(StorePath::is_present).or(config.named_weights(folder)?)
            {
                return Ok(Some(named).filter(|named| !is_own(named)));
            }
            config.model_names(None)
        }
        // An adapter or a variant is asked for as such, so only its own other forms can hide it.
        Some((tool, variant)) => tool.names(variant),
    };
    let mut preferred = names.iter().map(|name| folder.join(name)).take_while(|path| !is_own(path));
    Ok(preferred.find(|path| path.is_present() || is_coming(path.as_path())))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const DIFFUSERS: &str = "diffusion_pytorch_model.safetensors";

    /// The name of what would shadow `saved`, in a folder with `config` and these `others`.
    fn shadow(saved: &str, others: &[&str], config: &str) -> Option<String> {
        let folder = tempfile::tempdir().unwrap();
        others.iter().for_each(|name| fs::write(folder.path().join(name), "").unwrap());
        fs::write(folder.path().join("config.json"), config).unwrap();
        shadowing(&StorePath::local(folder.path().join(saved)), |_| false)
            .unwrap()
            .map(|path| path.name())
    }

    #[test]
    fn a_save_is_shadowed_by_what_its_tool_prefers() {
        for (saved, other, config) in [
            ("pytorch_model.bin", "model.safetensors", "{}"),
            ("pytorch_model.bin", "model.safetensors.index.json", "{}"),
            ("adapter_model.bin", "adapter_model.safetensors", "{}"),
            ("pytorch_model.fp16.bin", "model.safetensors.index.fp16.json", "{}"),
            (DIFFUSERS, "model.safetensors", "{}"),
            ("model.safetensors", DIFFUSERS, r#"{"_diffusers_version": "0.43.0"}"#),
            ("model.safetensors", "a.safetensors", r#"{"transformers_weights": "a.safetensors"}"#),
        ] {
            assert_eq!(shadow(saved, &[other], config).as_deref(), Some(other), "{saved}");
        }
    }

    #[test]
    fn a_save_is_not_shadowed_by_what_it_replaces_outranks_or_accompanies() {
        let named = r#"{"transformers_weights": "model.safetensors.index.json"}"#;
        for (saved, other, config) in [
            ("model.safetensors", "model.safetensors", "{}"),
            ("model.safetensors", "model.safetensors.index.json", named),
            ("model.safetensors", "pytorch_model.bin", "not JSON"),
            (DIFFUSERS, "diffusion_pytorch_model.safetensors.index.json", "{}"),
            ("step-200.safetensors", "step-100.safetensors", "{}"),
            ("optimizer.pt", "model.safetensors", named),
            ("model.fp16.safetensors", "model.safetensors", "{}"),
            ("adapter_model.safetensors", "model.safetensors", "{}"),
        ] {
            assert_eq!(shadow(saved, &[other], config), None, "{saved} beside {other}");
        }
    }
}
