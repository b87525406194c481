//! Writes the check that a type which is `Clone` or `Deserialize` holds no `Shared` by accident.
//! The compiler makes it, with the help of `paramtree`'s `copy_check`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Generics, Type, parse_quote};

use crate::parse::Tree;
use crate::syntax::{Named, mentions, ungroup};

pub(crate) fn check(tree: &Tree<'_>, generics: &Generics) -> TokenStream {
    let (name, library) = (&tree.input.ident, &tree.options.library);
    // A generic type is `Clone` only for some arguments, so the question is put for those.
    let mut generics = generics.clone();
    // A second `Deserialize` bound, with another lifetime, would be ambiguous.
    let names_it = |word: &Ident| word == "Deserialize";
    let is_bounded = mentions(&generics, &names_it) || mentions(&generics.where_clause, &names_it);
    let serde = (!is_bounded).then(|| quote!(+ #library::__private::Deserialize));
    for parameter in tree.input.generics.type_params().map(|parameter| &parameter.ident) {
        let bound = parse_quote!(#parameter: ::core::clone::Clone #serde);
        generics.make_where_clause().predicates.push(bound);
    }
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();

    let fields = tree.fields().filter(|field| field.is_walked() && field.options.shared.is_none());
    let questions = fields.flat_map(|field| {
        parts(&field.syntax.ty).into_iter().map(move |part| {
            let place = field.syntax.ty.span().resolved_at(Span::call_site());
            let support = quote!(#library::__private).into_iter().map(|mut token| {
                token.set_span(token.span().located_at(place));
                token
            });
            let support: TokenStream = support.collect();
            quote_spanned!(place=> #support::require(#support::ask::<Self, #part>().verdict());)
        })
    });
    quote! {
        impl #impl_generics #library::__private::Check for #name #type_generics #where_clause {
            fn check() {
                #(#questions)*
            }
        }
    }
}

/// `ty` and the types that it is spelt with, any of which may be a `Shared`.
fn parts(ty: &Type) -> Vec<TokenStream> {
    // An argument that is one word may be a constant. If it is an alias, the library's own
    // containers see through it.
    let is_surely_a_type =
        |argument: &&Type| Named::of(argument).is_none_or(|it| it.path.get_ident().is_none());
    let inner = match (ungroup(ty), Named::of(ty)) {
        (Type::Array(array), _) => vec![&*array.elem],
        (Type::Slice(slice), _) => vec![&*slice.elem],
        (Type::Tuple(tuple), _) => tuple.elems.iter().collect(),
        (_, Some(named)) if named.name != "PhantomData" => {
            named.arguments.into_iter().filter(is_surely_a_type).collect()
        }
        _ => Vec::new(),
    };
    [ty.to_token_stream()].into_iter().chain(inner.into_iter().flat_map(parts)).collect()
}
