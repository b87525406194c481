//! The `DeviceResident` derive macro. Use it through `paramtree`, which documents it.

mod attr;
mod bounds;
mod check;
mod copies;
mod generate;
mod mistakes;
mod parse;
mod setting;
mod syntax;

use proc_macro::TokenStream;
use syn::{DeriveInput, parse_macro_input};

use crate::mistakes::Mistakes;

/// Implements `DeviceResident` by walking each field of a struct or an enum.
#[proc_macro_derive(DeviceResident, attributes(resident))]
pub fn derive_device_resident(input: TokenStream) -> TokenStream {
    expand(&parse_macro_input!(input)).into()
}

/// The impl is written even after a mistake, so that the type's users report no errors of their own.
fn expand(input: &DeriveInput) -> proc_macro2::TokenStream {
    let mut mistakes = Mistakes::default();
    let tree = parse::tree(input, &mut mistakes);
    check::tree(&tree, &mut mistakes);
    let implementation = generate::implementation(&tree, &bounds::generics(&tree));
    quote::quote!(#mistakes #implementation)
}
