//! The last stage: writes the impl.
//!
//! The code lands among the user's names, so every item has its full path. Locals start with two
//! underscores because hygiene does not keep a pattern from matching the user's constants.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote};
use syn::{Data, Generics, Path, Type};

use crate::attr::Tie;
use crate::parse::{Field, Role, Segment, Tree, Variant};
use crate::syntax::{mentions, ungroup};
use crate::{copies, setting};

pub(crate) fn implementation(tree: &Tree<'_>, generics: &Generics) -> TokenStream {
    let name = &tree.input.ident;
    let library = &tree.options.library;
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();
    let walker = local("walker");
    let assertions = tree.fields().filter_map(|field| match &field.role {
        Role::Setting(claimed) if !setting::is_stored(claimed) => {
            Some(confirm(field, claimed, library))
        }
        _ => None,
    });
    let check = copies::check(tree, generics);
    let walk = body(tree, Access::Read);
    let walk_mut = body(tree, Access::Write);
    let blank = blank(tree);
    // Not always: a crate that forbids the lint would refuse the attribute.
    let allow =
        mentions(tree.input, &|word| word == "deprecated").then(|| quote!(#[allow(deprecated)]));

    quote! {
        #[automatically_derived]
        #allow
        impl #impl_generics #library::DeviceResident for #name #type_generics #where_clause {
            fn walk(&self, #walker: &mut #library::Walker<'_>) -> #library::Result<()> {
                #(let _ = #assertions;)*
                #walk
            }

            fn walk_mut(&mut self, #walker: &mut #library::WalkerMut<'_>) -> #library::Result<()> {
                #walk_mut
            }

            #blank
        }

        #[automatically_derived]
        #allow
        #check
    }
}

/// The type's default, if it has one. A type that may be unsized cannot even be asked.
fn blank(tree: &Tree<'_>) -> Option<TokenStream> {
    let library = &tree.options.library;
    let last = tree.fields().last().map(|field| ungroup(&field.syntax.ty));
    let generics = &tree.input.generics;
    let relaxes = |word: &Ident| word == "Sized";
    let may_be_unsized = matches!(last, Some(Type::Slice(_) | Type::TraitObject(_)))
        || mentions(generics, &relaxes)
        || mentions(&generics.where_clause, &relaxes);
    (!may_be_unsized).then(|| quote! {
        fn blank() -> ::core::option::Option<Self> {
            #library::__private::Blank::<Self>(#library::__private::NoDefault(::core::marker::PhantomData)).make()
        }
    })
}

/// Which of the two methods is being written.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

fn local(name: &str) -> Ident {
    format_ident!("__{name}", span = Span::mixed_site())
}

fn body(tree: &Tree<'_>, access: Access) -> TokenStream {
    let arms = tree.variants.iter().map(|variant| arm(tree, variant, access));
    let walk = match tree.input.data {
        // Already reported.
        Data::Union(_) => quote!(::core::result::Result::Ok(())),
        _ if tree.variants.is_empty() => quote!(match *self {}),
        _ => quote!(match *self { #(#arms)* }),
    };
    if tree.options.unsplit { within(&quote!(unsplit), &walk) } else { walk }
}

fn arm(tree: &Tree<'_>, variant: &Variant<'_>, access: Access) -> TokenStream {
    let (path, library, walker) = (&variant.path, &tree.options.library, local("walker"));
    // Settings and ties say nothing that a change needs.
    let reads = access == Access::Read;
    let is_used = |field: &&Field<'_>| match &field.role {
        Role::Setting(claimed) => reads && setting::is_stored(claimed),
        _ => field.is_walked(),
    };
    let (mut bindings, mut steps) = (Vec::new(), Vec::new());
    for (n, field) in variant.fields.iter().filter(is_used).enumerate() {
        let (member, value) = (&field.member, local(&format!("field{n}")));
        // A setting is copied, since a packed struct lends none of its fields.
        let (mode, step) = match (&field.role, access) {
            (Role::Setting(claimed), _) => (
                if setting::is_copied(claimed) { quote!() } else { quote!(ref) },
                setting_step(field, claimed, &value, library),
            ),
            (_, Access::Read) => (quote!(ref), step(field, &value, library, access)),
            (_, Access::Write) => (quote!(ref mut), step(field, &value, library, access)),
        };
        bindings.push(quote!(#member: #mode #value));
        steps.push(step);
    }
    let ties = variant.ties(&tree.options.ties).into_iter().filter(|_| reads);
    let ties = ties.map(|Tie { alias, path }| quote!(#walker.tie(#alias, #path)));
    quote! {
        #path { #(#bindings,)* .. } => {
            #(#steps?;)*
            #(#ties;)*
            ::core::result::Result::Ok(())
        }
    }
}

/// The function that exists only if a setting has the type that it is written as.
fn confirm(field: &Field<'_>, claimed: &TokenStream, library: &Path) -> TokenStream {
    let written = &field.syntax.ty;
    quote!(<#written as #library::__private::Setting<#claimed>>::confirm)
}

/// Hands one stored setting, bound to `value`, to the walker.
fn setting_step(
    field: &Field<'_>,
    claimed: &TokenStream,
    value: &Ident,
    library: &Path,
) -> TokenStream {
    let (confirm, walker) = (confirm(field, claimed, library), local("walker"));
    let (name, written) = (field.segment.text().unwrap_or_default(), &field.syntax.ty);
    let value = match setting::is_copied(claimed) {
        true => quote!(&#confirm(#value)),
        false => quote!(<&#written as #library::__private::Setting<&#claimed>>::confirm(#value)),
    };
    quote!(#library::__private::setting(#name, #value, #walker))
}

/// Hands one field, bound to `value`, to the walker.
fn step(field: &Field<'_>, value: &Ident, library: &Path, access: Access) -> TokenStream {
    let walker = local("walker");
    let ty = &field.syntax.ty;
    let support = quote!(#library::__private);
    let lend = match access {
        Access::Read => quote!(lend),
        Access::Write => quote!(lend_mut),
    };
    if matches!(field.role, Role::Persistent) {
        let name = match field.segment.text() {
            Some(name) => quote!(::core::option::Option::Some(#name)),
            None => quote!(::core::option::Option::None),
        };
        return quote!(<#ty as #support::Persistent>::#lend(#value, #name, #walker));
    }

    let segment = match &field.segment {
        Segment::Name(name) => quote!(Name(#name)),
        Segment::Index(index) => quote!(Index(#index)),
        Segment::Nothing => quote!(Nothing),
    };
    let mut step =
        quote!(<#ty as #support::Field>::#lend(#value, #support::Segment::#segment, #walker));
    if field.options.transient.is_some() {
        step = within(&quote!(transient), &step);
    }
    if field.options.keep_on_host.is_some() {
        step = within(&quote!(keep_on_host), &step);
    }
    step
}

/// Runs `walk` inside one of the walker's scopes.
fn within(scope: &TokenStream, walk: &TokenStream) -> TokenStream {
    let walker = local("walker");
    quote!(#walker.#scope(|#walker| #walk))
}
