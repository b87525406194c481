//! Recognises plain settings, the fields that need no attribute though they hold no tensor.

use proc_macro2::{Ident, Span, TokenStream};
use quote::quote;
use syn::{Generics, Path, Type};

use crate::syntax::{Named, mentions, ungroup};

const PRIMITIVES: [&str; 16] = [
    "bool", "char", "f32", "f64", "i8", "i16", "i32", "i64", "i128", "isize", "u8", "u16", "u32",
    "u64", "u128", "usize",
];

/// What a list may hold. Floats and bytes may be weights, which belong in a tensor.
const LISTED: [&str; 11] =
    ["bool", "i16", "i32", "i64", "i128", "isize", "u16", "u32", "u64", "u128", "usize"];

/// If `ty` is written as a setting, the full name of the type that it then has to be.
pub(crate) fn claimed_type(ty: &Type, generics: &Generics, library: &Path) -> Option<TokenStream> {
    let inner = |ty| claimed_type(ty, generics, library);
    let listed = |ty| {
        let is_data =
            |word: &Ident| PRIMITIVES.iter().any(|name| word == name && !LISTED.contains(name));
        inner(ty).filter(|item| is_stored(item) && !mentions(item, &is_data))
    };
    match (ungroup(ty), Named::of(ty)) {
        (Type::Array(array), _) => {
            let (item, len) = (listed(&array.elem)?, &array.len);
            Some(quote!([#item; #len]))
        }
        (Type::Tuple(tuple), _) if (2..=4).contains(&tuple.elems.len()) => {
            let items: Option<Vec<_>> =
                tuple.elems.iter().map(|ty| inner(ty).filter(is_stored)).collect();
            items.map(|items| quote!((#(#items),*)))
        }
        (_, Some(Named { name, arguments, .. })) if arguments.len() == 1 => {
            match &*name.to_string() {
                "Option" => inner(arguments[0]).map(|item| quote!(::core::option::Option<#item>)),
                "Vec" => listed(arguments[0]).map(|item| quote!(#library::__private::Vec<#item>)),
                _ => None,
            }
        }
        _ => single(ty, generics, library),
    }
}

/// Whether a setting of the type `claimed` is made of numbers and flags, which a checkpoint keeps.
pub(crate) fn is_stored(claimed: &TokenStream) -> bool {
    mentions(claimed, &|word| word != "char" && PRIMITIVES.iter().any(|name| word == name))
}

/// Whether a stored setting is `Copy`.
pub(crate) fn is_copied(claimed: &TokenStream) -> bool {
    !mentions(claimed, &|word| word == "Vec")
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
        "String" | "PathBuf" => Some(quote!(#library::__private::#name)),
        "Device" | "DType" => Some(quote!(#library::#name)),
        other => PRIMITIVES.contains(&other).then(|| quote!(::core::primitive::#name)),
    }
}
