//! Writing the module.

use std::collections::{BTreeMap, BTreeSet};

use super::structs::{Struct, Structs};
use super::types::{Field, Record, Type};

/// `setup` completes a default model. `load_calls` are the methods of `Load` that it needs, if any.
pub fn module(
    structs: &Structs<'_>,
    ties: &[(String, String)],
    setup: &[String],
    load_calls: &str,
) -> String {
    let mut imports = Imports::default();
    imports.add("paramtree", "DeviceResident");
    let mut all: Vec<_> = structs.iter().collect();
    all.sort_by_key(|(record, _)| record.layer.is_some());
    let mut ties = ties.iter();
    let mut items: Vec<_> = (all.iter())
        .map(|(record, named)| {
            // The root comes first and drains `ties`, so only it gets these attributes.
            let ties =
                ties.by_ref().map(|(alias, key)| format!("#[resident(tie({alias:?}, {key:?}))]\n"));
            let ties: String = ties.collect();
            let definition = definition(record, named, structs, &mut imports);
            format!("#[derive(Clone, Debug, Default, DeviceResident)]\n{ties}{definition}")
        })
        .collect();
    let (root, named) = all[0];
    items.insert(1, constructors(&named.name, root.is_generic(), setup, load_calls));
    format!("{}\n{}", imports.text(), items.join("\n"))
}

/// `lazy` belongs to the default float type alone: Rust would not infer that type for a call.
fn constructors(name: &str, is_generic: bool, setup: &[String], load_calls: &str) -> String {
    let source = match load_calls {
        "" => "path".into(),
        calls => format!("Load::new(path){calls}"),
    };
    let growing = match setup.iter().any(|line| line.contains("resize_with")) {
        true => format!(
            "\n    /// For any number of layers, use `load(Load::new(path){load_calls}.grow())`."
        ),
        false => String::new(),
    };
    let default =
        if is_generic { format!("{name}::<T>::default()") } else { "Self::default()".into() };
    let lines = match setup {
        [] => vec![default],
        _ => [&[format!("let mut model = {default};")], setup, &["model".into()]].concat(),
    };
    let body: String = lines.iter().map(|line| format!("        {line}\n")).collect();
    let body = match is_generic {
        false => body,
        true => format!(
            "        Self::lazy_as()
    }}

    /// The same with weights of another float type, such as `paramtree::half::bf16`.
    pub fn lazy_as<T: Element>() -> {name}<T> {{
{body}"
        ),
    };
    format!(
        "impl {name} {{
    /// The model with its layers, but no memory yet.
    ///
    /// `load({source})` gives each tensor its shape and its data.{growing}
    pub fn lazy() -> Self {{
{body}    }}
}}
"
    )
}

fn definition(
    record: &Record,
    named: &Struct<'_>,
    structs: &Structs<'_>,
    imports: &mut Imports,
) -> String {
    let mut body = String::new();
    for ((field, name), shapes) in record.fields.iter().zip(&named.fields).zip(&named.shapes) {
        if let Some(shape @ [_, _, ..]) = shapes.first().filter(|_| shapes.len() == 1)
            && record.layer.is_none()
        {
            let axes: Vec<_> = shape.iter().map(usize::to_string).collect();
            body += &format!("    /// {}\n", axes.join(" × "));
        }
        if let Type::LooseValues(_) = field.ty {
            body += "    /// Plain values that fit no field. `values.value(key)` reads one.\n";
        }
        body += &attribute(field, name);
        let ty = spelling(&field.ty, structs, imports);
        let ty = if field.is_optional { format!("Option<{ty}>") } else { ty };
        body += &format!("    pub {name}: {ty},\n");
    }
    let (name, newline) = (&named.name, if body.is_empty() { "" } else { "\n" });
    let parameters = if record.is_generic() { "<T: Element = f32>" } else { "" };
    format!("pub struct {name}{parameters} {{{newline}{body}}}\n")
}

fn attribute(field: &Field, name: &str) -> String {
    let mut options = Vec::new();
    if let Type::Value(_) = field.ty {
        options.push("persistent".into());
    }
    if field.segment.is_empty() || matches!(field.ty, Type::Keyed(_)) {
        options.push("flatten".into());
    } else if field.segment != name {
        options.push(format!("rename = {:?}", field.segment));
    }
    if options.is_empty() {
        String::new()
    } else {
        format!("    #[resident({})]\n", options.join(", "))
    }
}

/// The name of a type without its arguments, as it stands before `::default`.
pub fn head<'s>(ty: &'s Type, structs: &'s Structs<'_>) -> &'s str {
    match ty {
        Type::Tensor(tensor) if tensor.is_trained => "Param",
        Type::Tensor(_) => "Tensor",
        Type::Value(name) => name,
        Type::LooseValues(_) => "StateDict",
        Type::Vec(_) => "Vec",
        Type::Numbered(_) | Type::Keyed(_) => "BTreeMap",
        Type::Struct(record) => &structs.get(record).name,
    }
}

fn spelling(ty: &Type, structs: &Structs<'_>, imports: &mut Imports) -> String {
    let head = head(ty, structs);
    match ty {
        Type::Tensor(_) | Type::LooseValues(_) => imports.add("paramtree", head),
        Type::Numbered(_) | Type::Keyed(_) => imports.add("std::collections", head),
        Type::Value(_) | Type::Vec(_) | Type::Struct(_) => {}
    }
    let mut inner = |ty: &Type| spelling(ty, structs, imports);
    let arguments = match ty {
        Type::Tensor(tensor) => {
            let fixed = tensor.rank.filter(|&rank| rank <= 6);
            let dimension = fixed.map_or("IxDyn".into(), |rank| format!("Ix{rank}"));
            imports.add("paramtree::ndarray", &dimension);
            if tensor.dtype.is_none() {
                imports.add("paramtree", "Element");
            }
            format!("{}, {dimension}", tensor.dtype.map_or("T".into(), |it| it.to_string()))
        }
        Type::Vec(item) => inner(item),
        Type::Numbered(item) => format!("usize, {}", inner(item)),
        Type::Keyed(item) => format!("&'static str, {}", inner(item)),
        Type::Struct(record) if record.is_generic() => "T".into(),
        Type::Value(_) | Type::LooseValues(_) | Type::Struct(_) => return head.into(),
    };
    format!("{head}<{arguments}>")
}

/// The names that are used from each module.
#[derive(Default)]
struct Imports(BTreeMap<&'static str, BTreeSet<String>>);

impl Imports {
    fn add(&mut self, module: &'static str, name: &str) {
        self.0.entry(module).or_default().insert(name.into());
    }

    /// In rustfmt's order, with the standard library apart.
    fn text(&self) -> String {
        let lines = self.0.iter().map(|(module, names)| {
            match &names.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                [name] => format!("use {module}::{name};\n"),
                names => format!("use {module}::{{{}}};\n", names.join(", ")),
            }
        });
        let (standard, mut ours): (Vec<_>, Vec<_>) =
            lines.partition(|it| it.starts_with("use std"));
        ours.sort();
        standard.into_iter().map(|line| line + "\n").chain(ours).collect()
    }
}
