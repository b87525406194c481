//! The last stage: writes the impl.
//!
//! The code lands among the user's names, so every item has its full path. Locals start with two
//! underscores because hygiene does not keep a pattern from matching the user's constants.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote};
use syn::{Data, Generics, Path};

use crate::attr::Tie;
use crate::parse::{Field, Role, Segment, Tree, Variant};
use crate::syntax::mentions;
use crate::{copies, setting};

pub(crate) fn implementation(tree: &Tree<'_>, generics: &Generics) -> TokenStream {
    let name = &tree.input.ident;
    let library = &tree.options.library;
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();
    let walker = local("walker");
    let check = copies::check(tree, generics);
    let walk = body(tree, Access::Read);
    let walk_mut = body(tree, Access::Write);
    // Not always: a crate that forbids the lint would refuse the attribute.
    let allow =
        mentions(tree.input, &|word| word == "deprecated").then(|| quote!(#[allow(deprecated)]));

    quote! {
        #[automatically_derived]
        #allow
        impl #impl_generics #library::DeviceResident for #name #type_generics #where_clause {
            fn walk(&self, #walker: &mut #library::Walker<'_>) -> #library::Result<()> {
                #walk
            }

            fn walk_mut(&mut self, #walker: &mut #library::WalkerMut<'_>) -> #library::Result<()> {
                #walk_mut
            }
        }

        #[automatically_derived]
        #allow
        #check
    }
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
        _ => quote!(match self { #(#arms)* }),
    };
    if tree.options.unsplit { within(&quote!(unsplit), &walk) } else { walk }
}

fn arm(tree: &Tree<'_>, variant: &Variant<'_>, access: Access) -> TokenStream {
    let (path, library, walker) = (&variant.path, &tree.options.library, local("walker"));
    // Settings and ties say nothing that a change needs.
    let reads = access == Access::Read;
    let is_used =
        |field: &&Field<'_>| field.is_walked() || (reads && matches!(field.role, Role::Setting(_)));
    let fields: Vec<_> = variant.fields.iter().filter(is_used).collect();
    let members = fields.iter().map(|field| &field.member);
    let values: Vec<_> = (0..fields.len()).map(|n| local(&format!("field{n}"))).collect();
    let steps = fields.iter().zip(&values).map(|(field, value)| match &field.role {
        Role::Setting(claimed) => setting_step(field, claimed, value, library),
        _ => {
            let step = step(field, value, library, access);
            quote!(#step?)
        }
    });
    let ties = variant.ties(&tree.options.ties).into_iter().filter(|_| reads);
    let ties = ties.map(|Tie { alias, path }| quote!(#walker.tie(#alias, #path)));
    quote! {
        #path { #(#members: #values,)* .. } => {
            #(#steps;)*
            #(#ties;)*
            ::core::result::Result::Ok(())
        }
    }
}

/// Checks that a setting has the type that it is written as, and hands it over if it is stored.
fn setting_step(
    field: &Field<'_>,
    claimed: &TokenStream,
    value: &Ident,
    library: &Path,
) -> TokenStream {
    let (written, walker) = (&field.syntax.ty, local("walker"));
    let confirmed = quote!(<#written as #library::__private::Setting<#claimed>>::confirm(#value));
    if !setting::is_stored(claimed) {
        return confirmed;
    }
    let name = field.segment.text().unwrap_or_default();
    quote!(#library::__private::setting(#name, *#confirmed, #walker))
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
