//! The second stage: options that are well formed, but make no sense where they stand.

use std::collections::HashSet;

use quote::ToTokens;

use crate::attr::FieldOptions;
use crate::mistakes::Mistakes;
use crate::parse::{Field, Role, Tree, Variant};

pub(crate) fn tree(tree: &Tree<'_>, mistakes: &mut Mistakes) {
    for field in tree.fields() {
        options_suit_the_role(field, mistakes);
        new_name_is_usable(&field.options, mistakes);
    }
    for variant in &tree.variants {
        paths_differ(variant, mistakes);
    }
    ties_lead_somewhere(tree, mistakes);
}

fn options_suit_the_role(field: &Field<'_>, mistakes: &mut Mistakes) {
    let FieldOptions { rename, flatten, persistent, transient, keep_on_host, shared, .. } =
        &field.options;
    let rename = rename.as_ref().map(|(option, _)| option);
    let for_tensors = [flatten, transient, keep_on_host].into_iter().flatten();
    match field.role {
        Role::Resident => {}
        Role::Skipped => {
            for option in for_tensors.chain(rename).chain(persistent).chain(shared) {
                let why = "a skipped field is never walked";
                mistakes
                    .add(option, format!("`{option}` contradicts `skip`, as {why}: remove one"));
            }
        }
        Role::Persistent => {
            for option in for_tensors {
                let why = "which saves one value that is on no device";
                mistakes
                    .add(option, format!("`{option}` contradicts `persistent`, {why}: remove one"));
            }
        }
        Role::Setting(_) => {
            let why = "does nothing on a plain setting, which is neither moved nor loaded";
            for option in for_tensors.chain(shared) {
                mistakes.add(option, format!("`{option}` {why}: remove it"));
            }
            if let Some(option) = rename {
                mistakes.add(option, format!("`rename` {why}: remove it, or add `persistent`"));
            }
        }
    }
}

fn new_name_is_usable(options: &FieldOptions, mistakes: &mut Mistakes) {
    let Some((option, name)) = &options.rename else { return };
    if options.flatten.is_some() {
        mistakes
            .add(option, "a flattened field has no name to change: remove `rename` or `flatten`");
    } else if name.value().is_empty() {
        mistakes.add(name, "a name cannot be empty: to add nothing to the path, write `flatten`");
    } else if name.value().split('.').any(str::is_empty) {
        mistakes.add(name, "the walk puts dots between names: remove the spare dot");
    }
}

/// Clashes that come through `flatten` or a map are found at run time.
fn paths_differ(variant: &Variant<'_>, mistakes: &mut Mistakes) {
    let mut taken = HashSet::new();
    for field in variant.fields.iter().filter(|field| field.is_walked()) {
        let Some(path) = field.segment.text().and_then(|path| taken.replace(path)) else {
            continue;
        };
        let place: &dyn ToTokens = match (&field.options.rename, &field.syntax.ident) {
            (Some((_, name)), _) => name,
            (None, Some(name)) => name,
            (None, None) => &field.syntax.ty,
        };
        let cure = "give one of them another with `#[resident(rename = \"..\")]`";
        mistakes.add(place, format!("two fields have the path `{path}`: {cure}"));
    }
}

/// The rest of each path is checked at run time.
fn ties_lead_somewhere(tree: &Tree<'_>, mistakes: &mut Mistakes) {
    let ties = &tree.options.ties;
    let usable = tree.variants.iter().flat_map(|variant| variant.ties(ties));
    let usable: HashSet<_> = usable.map(|tie| tie.path.value()).collect();
    let mut aliases = HashSet::new();
    for tie in ties {
        let (alias, path) = (tie.alias.value(), tie.path.value());
        if alias == path {
            mistakes.add(&tie.alias, "a path cannot be tied to itself: name the other one first");
        } else if !usable.contains(&path) {
            let cure = "write the alias first, and then the path that owns the data";
            mistakes.add(&tie.path, format!("no field leads to `{path}`: {cure}"));
        } else if !aliases.insert(alias.clone()) {
            mistakes.add(&tie.alias, format!("`{alias}` is tied twice: remove one"));
        }
    }
}
