//! The third stage: the impl's `where` clause.
//!
//! Bounds fall on the fields' types, not on the parameters: `Param<T, D>` is resident though `T` is
//! not. But the compiler takes a bound on trust until the type is used, and cannot prove one that
//! leads back to the impl. So each is put on the smallest part of the type that needs it, and the
//! rest is checked at the field.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote};
use syn::{Generics, Type, TypeParamBound, WherePredicate, parse_quote};

use crate::parse::{Role, Tree};
use crate::syntax::{Named, mentions, ungroup};

/// The type's own generics, with the bounds that its walk needs.
pub(crate) fn generics(tree: &Tree<'_>) -> Generics {
    let mut generics = tree.input.generics.clone();
    let predicates = &mut generics.make_where_clause().predicates;
    match &tree.options.bound {
        Some(written) => predicates.extend(written.iter().cloned()),
        None => predicates.extend(infer(tree)),
    }
    generics
}

fn infer(tree: &Tree<'_>) -> Vec<WherePredicate> {
    let library = &tree.options.library;
    let mut bounds = Bounds { tree, found: Vec::new() };
    for field in tree.fields() {
        let ty = &field.syntax.ty;
        match field.role {
            Role::Resident => bounds.resident(ty, false),
            Role::Persistent => bounds.add(ty, &quote!(#library::__private::Persistent)),
            Role::Setting(_) | Role::Skipped => {}
        }
    }
    bounds.found
}

struct Bounds<'a> {
    tree: &'a Tree<'a>,
    found: Vec<WherePredicate>,
}

impl Bounds<'_> {
    /// Adds what makes `ty` resident. It is `nested` if a container holds it.
    fn resident(&mut self, ty: &Type, nested: bool) {
        match ungroup(ty) {
            Type::Array(array) => self.resident(&array.elem, nested),
            Type::Slice(slice) => self.resident(&slice.elem, nested),
            Type::Reference(reference) => self.resident(&reference.elem, true),
            Type::Tuple(tuple) => tuple.elems.iter().for_each(|ty| self.resident(ty, nested)),
            // Resident through a supertrait, or not at all.
            Type::TraitObject(_) => {}
            _ => match Named::of(ty) {
                Some(named) => self.resident_named(ty, &named, nested),
                None => self.resident_whole(ty),
            },
        }
    }

    fn resident_named(&mut self, ty: &Type, named: &Named<'_>, nested: bool) {
        if (nested && self.is_own_type(named)) || self.is_element(named) {
            return;
        }
        let name = named.name.to_string();
        match (name.as_str(), named.arguments.as_slice()) {
            ("PhantomData", _) => {}
            (
                "Option" | "Box" | "Vec" | "VecDeque" | "Arc" | "Mutex" | "RwLock" | "RefCell"
                | "OnceLock",
                [inner],
            ) => self.resident(inner, true),
            (_, arguments) if is_raw_array(&name) && !arguments.is_empty() => {
                self.resident(arguments[0], true);
            }
            (_, arguments) if !arguments.iter().any(|ty| self.recurs(ty)) => {
                self.resident_whole(ty)
            }
            // The rest hold the deriving type, so what their impls ask for is spelled out.
            ("Shared", [inner]) => {
                self.add(inner, &quote!(::core::clone::Clone));
                self.resident(inner, true);
            }
            (map @ ("BTreeMap" | "HashMap" | "IndexMap"), [key, value, hasher @ ..]) => {
                let hash = (map != "BTreeMap").then(|| quote!(+ ::core::hash::Hash));
                let order = if map == "IndexMap" { quote!(Eq) } else { quote!(Ord) };
                self.add(key, &quote!(::core::cmp::#order + ::core::fmt::Display #hash));
                for hasher in hasher {
                    self.add(hasher, &quote!(::core::hash::BuildHasher + ::core::default::Default));
                }
                self.resident(value, true);
            }
            (_, arguments) => arguments.iter().for_each(|ty| self.resident(ty, true)),
        }
    }

    fn resident_whole(&mut self, ty: &Type) {
        let library = &self.tree.options.library;
        self.add(ty, &quote!(#library::DeviceResident));
    }

    /// Adds `ty: bound`, unless the compiler can check that at the field.
    fn add(&mut self, ty: &Type, bound: &TokenStream) {
        let generics = &self.tree.input.generics;
        let is_generic = |word: &Ident| {
            generics.type_params().any(|parameter| parameter.ident == *word || word == "Self")
        };
        if mentions(ty, &is_generic) {
            self.found.push(parse_quote!(#ty: #bound));
        }
    }

    /// Whether `ty` may hold the deriving type.
    fn recurs(&self, ty: &Type) -> bool {
        match Named::of(ty) {
            Some(named) => {
                self.is_own_type(&named) || named.arguments.iter().any(|ty| self.recurs(ty))
            }
            None => mentions(ty, &|word| word == "Self" || *word == self.tree.input.ident),
        }
    }

    /// Whether this names the deriving type. `other::Name` is taken for a namesake.
    fn is_own_type(&self, named: &Named<'_>) -> bool {
        let root = named.root();
        let is_local = named.path.segments.len() == 1 || root == "self" || root == "crate";
        named.name == "Self" || (is_local && *named.name == self.tree.input.ident)
    }

    /// Whether this is a parameter declared as a tensor's `Element` or `Dimension`, which no
    /// resident type is. Without a bound, a `Vec<T>` of numbers fails at its field.
    fn is_element(&self, named: &Named<'_>) -> bool {
        let Some(name) = named.path.get_ident() else { return false };
        let generics = &self.tree.input.generics;
        let inline =
            generics.type_params().filter(|it| it.ident == *name).flat_map(|it| &it.bounds);
        let clauses = generics.where_clause.iter().flat_map(|clause| &clause.predicates);
        let trailing = clauses.filter_map(|predicate| match predicate {
            WherePredicate::Type(it) if *name == it.bounded_ty.to_token_stream().to_string() => {
                Some(&it.bounds)
            }
            _ => None,
        });
        inline.chain(trailing.flatten()).any(|bound| match bound {
            TypeParamBound::Trait(bound) => (bound.path.segments.last())
                .is_some_and(|last| last.ident == "Element" || last.ident == "Dimension"),
            _ => false,
        })
    }
}

/// Whether this is a name of ndarray's or cudarc's storage. A bound on such a type could never
/// hold, and would only put off the error that says to wrap it in `Tensor`.
fn is_raw_array(name: &str) -> bool {
    let family = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == 'D');
    matches!(family, "Array" | "ArcArray" | "ArrayView" | "ArrayViewMut" | "CowArray" | "CudaSlice")
}
