//! Reads `#[resident(..)]`. Whether the options suit their field is for `check` to say.

use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Attribute, Expr, ExprLit, Ident, Lit, LitStr, Meta, Path, Token, WherePredicate};

use crate::mistakes::Mistakes;

/// An option's name, and how it is written in full.
type Spelling = (&'static str, &'static str);

const FIELD_OPTIONS: &[Spelling] = &[
    ("skip", "skip"),
    ("rename", "rename = \"name\""),
    ("flatten", "flatten"),
    ("persistent", "persistent"),
    ("transient", "transient"),
    ("keep_on_host", "keep_on_host"),
    ("shared", "shared"),
];

const TYPE_OPTIONS: &[Spelling] = &[
    ("unsplit", "unsplit"),
    ("tie", "tie(\"alias\", \"path\")"),
    ("crate", "crate = \"path::to::paramtree\""),
    ("bound", "bound = \"T: DeviceResident\""),
];

/// The options of a field. Each flag is kept as it was written, for its span.
#[derive(Default)]
pub(crate) struct FieldOptions {
    pub skip: Option<Ident>,
    pub rename: Option<(Ident, LitStr)>,
    pub flatten: Option<Ident>,
    pub persistent: Option<Ident>,
    pub transient: Option<Ident>,
    pub keep_on_host: Option<Ident>,
    pub shared: Option<Ident>,
}

impl FieldOptions {
    pub(crate) fn parse(attributes: &[Attribute], mistakes: &mut Mistakes) -> Self {
        let mut options = Self::default();
        for Entry { name, mut texts, .. } in entries(attributes, Site::Field, mistakes) {
            match name.to_string().as_str() {
                "skip" => options.skip = Some(name),
                "rename" => options.rename = texts.pop().map(|text| (name, text)),
                "flatten" => options.flatten = Some(name),
                "persistent" => options.persistent = Some(name),
                "transient" => options.transient = Some(name),
                "keep_on_host" => options.keep_on_host = Some(name),
                "shared" => options.shared = Some(name),
                other => unreachable!("`{other}` is not in FIELD_OPTIONS"),
            }
        }
        options
    }
}

/// `alias` is another name for what is at `path`.
pub(crate) struct Tie {
    pub alias: LitStr,
    pub path: LitStr,
}

/// The options of the struct or enum itself.
pub(crate) struct TypeOptions {
    pub unsplit: bool,
    pub ties: Vec<Tie>,
    /// Where `paramtree` is found.
    pub library: Path,
    /// Replaces the inferred bounds.
    pub bound: Option<Punctuated<WherePredicate, Token![,]>>,
}

impl TypeOptions {
    pub(crate) fn parse(attributes: &[Attribute], mistakes: &mut Mistakes) -> Self {
        let library = syn::parse_quote!(::paramtree);
        let mut options = Self { unsplit: false, ties: Vec::new(), library, bound: None };
        for entry in entries(attributes, Site::Type, mistakes) {
            match entry.name.to_string().as_str() {
                "unsplit" => options.unsplit = true,
                "tie" => {
                    let (alias, path) = (entry.texts[0].clone(), entry.texts[1].clone());
                    options.ties.push(Tie { alias, path });
                }
                "crate" => {
                    let library = entry.code(Path::parse_mod_style, mistakes);
                    options.library = library.unwrap_or(options.library);
                }
                "bound" => options.bound = entry.code(Punctuated::parse_terminated, mistakes),
                other => unreachable!("`{other}` is not in TYPE_OPTIONS"),
            }
        }
        options
    }
}

/// Reports any option on a variant, which has none of its own.
pub(crate) fn refuse_on_variant(attributes: &[Attribute], mistakes: &mut Mistakes) {
    for attribute in ours(attributes) {
        let message =
            "a variant takes no `resident` options: put them on its fields, or on the enum";
        mistakes.add(attribute, message);
    }
}

#[derive(Clone, Copy)]
enum Site {
    Field,
    Type,
}

impl Site {
    fn options(self) -> &'static [Spelling] {
        match self {
            Self::Field => FIELD_OPTIONS,
            Self::Type => TYPE_OPTIONS,
        }
    }

    fn find(self, name: &Ident) -> Option<&'static str> {
        self.options().iter().find(|(known, _)| name == known).map(|&(_, usage)| usage)
    }

    fn choices(self) -> String {
        let usages: Vec<_> = self.options().iter().map(|(_, usage)| format!("`{usage}`")).collect();
        usages.join(", ")
    }

    fn why_not(self, name: &Ident) -> String {
        match self {
            Self::Field if Self::Type.find(name).is_some() => {
                format!("`{name}` is an option of a type: move it above the `struct` or `enum`")
            }
            Self::Type if Self::Field.find(name).is_some() => {
                format!("`{name}` is an option of a field: move it to the fields that it is for")
            }
            _ => format!("unknown option `{name}`: write one of {}", self.choices()),
        }
    }
}

/// A known option, with as many strings as it takes.
struct Entry {
    name: Ident,
    texts: Vec<LitStr>,
    usage: &'static str,
}

impl Entry {
    fn new(meta: &Meta, site: Site) -> Result<Self, String> {
        let Some(name) = meta.path().get_ident() else {
            return Err(format!("unknown option: write one of {}", site.choices()));
        };
        let usage = site.find(name).ok_or_else(|| site.why_not(name))?;
        let texts = if usage.contains('(') {
            pair(meta).ok_or(format!("`{name}` needs two strings: write `{usage}`"))?
        } else if usage.contains('=') {
            vec![string(meta).ok_or(format!("`{name}` needs a string: write `{usage}`"))?]
        } else if let Meta::Path(_) = meta {
            Vec::new()
        } else {
            return Err(format!("`{name}` takes no value: write `{usage}` alone"));
        };
        Ok(Self { name: name.clone(), texts, usage })
    }

    fn repeats(&self, earlier: &Self) -> bool {
        self.name == earlier.name && self.name != "tie"
    }

    /// Parses the string as Rust.
    fn code<P: Parser>(&self, parser: P, mistakes: &mut Mistakes) -> Option<P::Output> {
        let text = self.texts.first()?;
        let report = |_: &syn::Error| {
            mistakes.add(text, format!("this does not parse: write it like `{}`", self.usage));
        };
        text.parse_with(parser).inspect_err(report).ok()
    }
}

fn string(meta: &Meta) -> Option<LitStr> {
    match &meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Some(text.clone()),
        _ => None,
    }
}

fn pair(meta: &Meta) -> Option<Vec<LitStr>> {
    let parser = Punctuated::<LitStr, Token![,]>::parse_terminated;
    let texts = meta.require_list().ok()?.parse_args_with(parser).ok()?;
    (texts.len() == 2).then(|| texts.into_iter().collect())
}

fn ours(attributes: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("resident"))
}

/// The well-formed options among `attributes`. Only `tie` may come twice.
fn entries(attributes: &[Attribute], site: Site, mistakes: &mut Mistakes) -> Vec<Entry> {
    let mut entries = Vec::<Entry>::new();
    for attribute in ours(attributes) {
        let Ok(list) = attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)
        else {
            let message = format!("write `#[resident(..)]` with a list of {}", site.choices());
            mistakes.add(attribute, message);
            continue;
        };
        for meta in &list {
            match Entry::new(meta, site) {
                Ok(entry) if entries.iter().any(|earlier| entry.repeats(earlier)) => {
                    mistakes.add(meta, format!("`{}` is given twice: remove one", entry.name));
                }
                Ok(entry) => entries.push(entry),
                Err(message) => mistakes.add(meta, message),
            }
        }
    }
    entries
}
