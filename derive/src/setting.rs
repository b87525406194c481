//! Recognises plain settings, the fields that need no attribute though they hold no tensor.

use proc_macro2::{Ident, Span, TokenStream};
use quote::quote;
use syn::{Generics, Path, Type};

use crate::syntax::{Named, mentions, ungroup};

const PRIMITIVES: [&str; 16] = [
    "bool", "char", "f32", "f64", "i8", "i16", "i32", "i64", "i128", "isize", "u8", "u16", "u32",
    "u64", "u128", "usize",
];

/// If `ty` is written as a setting, the full name of the type that it then has to be.
pub(crate) fn claimed_type(ty: &Type, generics: &Generics, library: &Path) -> Option<TokenStream> {
    match Named::of(ty) {
        Some(Named { name, arguments, .. }) if name == "Option" && arguments.len() == 1 => {
            let inner = single(arguments[0], generics, library)?;
            Some(quote!(::core::option::Option<#inner>))
        }
        _ => single(ty, generics, library),
    }
}

/// Whether a setting of the type `claimed` is a number or a flag, which a checkpoint keeps.
pub(crate) fn is_stored(claimed: &TokenStream) -> bool {
    mentions(claimed, &|word| word != "char" && PRIMITIVES.iter().any(|name| word == name))
}

fn single(ty: &Type, generics: &Generics, library: &Path) -> Option<TokenStream> {
    if let Type::Reference(reference) = ungroup(ty) {
        let is_str = reference.mutability.is_none() && Named::of(&reference.elem)?.name == "str";
        return is_str.then(|| quote!(&::core::primitive::str));
    }
    let named = Named::of(ty)?;
    let is_parameter = generics.type_params().any(|parameter| parameter.ident == *named.root());
    if is_parameter || !named.arguments.is_empty() {
        return None;
    }
    let mut name: Ident = named.name.clone();
    name.set_span(Span::call_site());
    match name.to_string().as_str() {
        "String" => Some(quote!(#library::__private::String)),
        "Device" | "DType" => Some(quote!(#library::#name)),
        other => PRIMITIVES.contains(&other).then(|| quote!(::core::primitive::#name)),
    }
}
