//! The first stage: from Rust syntax to what the walk does with each field.

use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Fields, Member};

use crate::attr::{self, FieldOptions, Tie, TypeOptions};
use crate::mistakes::Mistakes;
use crate::setting;

/// The type that derives the trait.
pub(crate) struct Tree<'a> {
    pub input: &'a DeriveInput,
    pub options: TypeOptions,
    /// A struct has one.
    pub variants: Vec<Variant<'a>>,
}

pub(crate) struct Variant<'a> {
    /// `Self` or `Self::Name`, as a pattern starts.
    pub path: TokenStream,
    pub fields: Vec<Field<'a>>,
}

pub(crate) struct Field<'a> {
    pub syntax: &'a syn::Field,
    pub member: Member,
    pub options: FieldOptions,
    pub role: Role,
    pub segment: Segment,
}

pub(crate) enum Role {
    Resident,
    Persistent,
    /// Written like a plain setting; holds the type that it then has to be.
    Setting(TokenStream),
    Skipped,
}

/// What a field adds to the path.
pub(crate) enum Segment {
    Name(String),
    Index(usize),
    Nothing,
}

impl Tree<'_> {
    pub(crate) fn fields(&self) -> impl Iterator<Item = &Field<'_>> {
        self.variants.iter().flat_map(|variant| &variant.fields)
    }
}

impl Variant<'_> {
    /// Those of `ties` whose path may lead into this variant, through a field or an earlier alias.
    pub(crate) fn ties<'t>(&self, ties: &'t [Tie]) -> Vec<&'t Tie> {
        let walked = self.fields.iter().filter(|field| field.is_walked());
        let mut starts: Vec<_> = walked.map(|it| it.segment.text().unwrap_or_default()).collect();
        let is_inside = |inner: &str, outer: &str| {
            outer.is_empty() || format!("{inner}.").starts_with(&format!("{outer}."))
        };
        let leads_inside = |tie: &&Tie| {
            let path = tie.path.value();
            let leads = starts.iter().any(|it| is_inside(&path, it) || is_inside(it, &path));
            starts.extend(leads.then(|| tie.alias.value()));
            leads
        };
        ties.iter().filter(leads_inside).collect()
    }
}

impl Field<'_> {
    pub(crate) fn is_walked(&self) -> bool {
        matches!(self.role, Role::Resident | Role::Persistent)
    }
}

impl Segment {
    pub(crate) fn text(&self) -> Option<String> {
        match self {
            Self::Name(name) => Some(name.clone()),
            Self::Index(index) => Some(index.to_string()),
            Self::Nothing => None,
        }
    }
}

pub(crate) fn tree<'a>(input: &'a DeriveInput, mistakes: &mut Mistakes) -> Tree<'a> {
    let options = TypeOptions::parse(&input.attrs, mistakes);
    let mut tree = Tree { input, options, variants: Vec::new() };
    match &input.data {
        Data::Struct(data) => tree.add_variant(quote!(Self), &data.fields, mistakes),
        Data::Enum(data) => {
            for syn::Variant { attrs, ident, fields, .. } in &data.variants {
                attr::refuse_on_variant(attrs, mistakes);
                tree.add_variant(quote!(Self::#ident), fields, mistakes);
            }
        }
        Data::Union(data) => {
            let message = "a walk cannot tell which field of a union is in use: write an `enum`";
            mistakes.add(data.union_token, message);
        }
    }
    tree
}

impl<'a> Tree<'a> {
    fn add_variant(&mut self, path: TokenStream, fields: &'a Fields, mistakes: &mut Mistakes) {
        let field = |(syntax, member): (&'a syn::Field, Member)| {
            let options = FieldOptions::parse(&syntax.attrs, mistakes);
            let role = self.role(syntax, &options);
            let segment = segment(&member, fields.len(), &options);
            Field { syntax, member, options, role, segment }
        };
        let fields = fields.iter().zip(fields.members()).map(field).collect();
        self.variants.push(Variant { path, fields });
    }

    fn role(&self, field: &syn::Field, options: &FieldOptions) -> Role {
        if options.skip.is_some() {
            Role::Skipped
        } else if options.persistent.is_some() {
            Role::Persistent
        } else {
            setting::claimed_type(&field.ty, &self.input.generics, &self.options.library)
                .map_or(Role::Resident, Role::Setting)
        }
    }
}

fn segment(member: &Member, field_count: usize, options: &FieldOptions) -> Segment {
    match (member, &options.rename) {
        _ if options.flatten.is_some() => Segment::Nothing,
        (_, Some((_, name))) => Segment::Name(name.value()),
        (Member::Named(name), None) => Segment::Name(name.unraw().to_string()),
        (Member::Unnamed(_), None) if field_count == 1 => Segment::Nothing,
        (Member::Unnamed(position), None) => Segment::Index(position.index as usize),
    }
}
