//! Writes the check that a type which is `Clone` or `Deserialize` holds no `Shared` by accident.
//! The compiler makes it, with the help of `paramtree`'s `copy_check`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Generics, Type, parse_quote};

use crate::parse::Tree;
use crate::syntax::{Named, ungroup};

pub(crate) fn check(tree: &Tree<'_>, generics: &Generics) -> TokenStream {
    let (name, library) = (&tree.input.ident, &tree.options.library);
    // A generic type is `Clone` only for some arguments, so the question is put for those.
    let mut generics = generics.clone();
    for parameter in tree.input.generics.type_params().map(|parameter| &parameter.ident) {
        let bound =
            parse_quote!(#parameter: ::core::clone::Clone + #library::__private::Deserialize);
        generics.make_where_clause().predicates.push(bound);
    }
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();

    let fields = tree.fields().filter(|field| field.is_walked() && field.options.shared.is_none());
    let questions = fields.flat_map(|field| {
        parts(&field.syntax.ty).into_iter().map(move |part| {
            let place = field.syntax.ty.span().resolved_at(proc_macro2::Span::call_site());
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
    let inner = match (ungroup(ty), Named::of(ty)) {
        (Type::Array(array), _) => vec![&*array.elem],
        (Type::Slice(slice), _) => vec![&*slice.elem],
        (Type::Tuple(tuple), _) => tuple.elems.iter().collect(),
        (_, Some(named))
            if !["Param", "Tensor", "PhantomData"].iter().any(|it| named.name == it) =>
        {
            named.arguments
        }
        _ => Vec::new(),
    };
    [ty.to_token_stream()].into_iter().chain(inner.into_iter().flat_map(parts)).collect()
}
