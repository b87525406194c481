//! The body of the constructor: what `default()` does not know, which is lengths and options.

use std::ops::Range;

use super::names::{self, Scope};
use super::print;
use super::structs::Structs;
use super::types::{Record, Type};
use crate::contents::outline::Node;

/// rustfmt breaks a chain of fields and calls that is wider than 60 columns.
const WIDEST_CHAIN: usize = 58;

/// Something to do to the place at `path`, whose parts are like `.layers` and `[0]`.
#[derive(Clone, PartialEq)]
struct Step {
    path: Vec<String>,
    action: Action,
}

#[derive(Clone, PartialEq)]
enum Action {
    Assign(String),
    /// Calls a method, and does the steps to what it lends.
    Call {
        method: String,
        variable: String,
        steps: Vec<Step>,
    },
    /// Does the steps to each item of a `Vec`, or each value of a map.
    Each {
        is_map: bool,
        variable: String,
        steps: Vec<Step>,
    },
    /// Gives a map these keys.
    Number(Range<usize>),
}

impl Step {
    fn here(action: Action) -> Self {
        Self { path: Vec::new(), action }
    }

    fn call(method: String, variable: &str, steps: Vec<Self>) -> Self {
        Self::here(Action::Call { method, variable: variable.into(), steps })
    }

    fn below(mut self, access: &str) -> Self {
        self.path.insert(0, access.into());
        self
    }

    /// The columns that it adds to a chain. An assignment has 30 more to spare on its line.
    fn width(&self) -> usize {
        let tail = match &self.action {
            Action::Assign(value) => value.len().saturating_sub(24),
            Action::Call { method, .. } => 1 + method.len(),
            Action::Each { is_map, .. } => usize::from(*is_map) * ".values_mut()".len(),
            Action::Number(_) => ".entry(index).or_default()".len(),
        };
        self.path.concat().len() + tail
    }

    fn write(&self, base: &str, scope: &Scope) -> Vec<String> {
        let place = format!("{base}{}", self.path.concat());
        // With no path, the place is a variable that holds a `&mut`.
        let is_reference = self.path.is_empty();
        let block = |head: String, body: Vec<String>| {
            let body = body.into_iter().map(|line| format!("    {line}"));
            [format!("{head} {{")].into_iter().chain(body).chain(["}".into()]).collect()
        };
        match &self.action {
            Action::Assign(value) => {
                vec![format!("{}{place} = {value};", if is_reference { "*" } else { "" })]
            }
            Action::Call { method, steps, .. } if steps.is_empty() => {
                vec![format!("{place}.{method};")]
            }
            Action::Call { method, variable, steps } => {
                let (variable, scope) = declare(variable, scope);
                let binding = format!("let {variable} = {place}.{method};");
                [vec![binding], write(&variable, steps, &scope)].concat()
            }
            Action::Each { is_map, variable, steps } => {
                let (variable, scope) = declare(variable, scope);
                let items = match (is_map, is_reference) {
                    (true, _) => format!("{place}.values_mut()"),
                    (false, true) => format!("{place}.iter_mut()"),
                    (false, false) => format!("&mut {place}"),
                };
                block(format!("for {variable} in {items}"), write(&variable, steps, &scope))
            }
            Action::Number(indices) => {
                let entry = format!("{place}.entry(index).or_default();");
                block(format!("for index in {indices:?}"), vec![entry])
            }
        }
    }
}

/// The statements that complete a default `model`, not yet indented.
pub fn constructor(structs: &Structs<'_>, root: &Record, outline: &Node<'_>) -> Vec<String> {
    let mut scope = Scope::default();
    let model = scope.claim("model", "_");
    scope.claim("index", "_");
    write(&model, &structs.record_steps(root, outline), &scope)
}

impl Structs<'_> {
    /// What completes a default `record`, so that it has a place for each key of `node`.
    fn record_steps(&self, record: &Record, node: &Node<'_>) -> Vec<Step> {
        let names = &self.get(record).fields;
        let mut all = Vec::new();
        for (place, field, part) in record.present(node) {
            let name = &names[place];
            let mut steps = self.steps(&field.ty, part, name);
            if field.is_optional && steps.is_empty() {
                let value = format!("Some({}::default())", print::head(&field.ty, self));
                steps = vec![Step::here(Action::Assign(value))];
            } else if field.is_optional {
                steps = vec![Step::call("get_or_insert_default()".into(), name, steps)];
            }
            all.extend(steps.into_iter().map(|step| step.below(&format!(".{name}"))));
        }
        all
    }

    fn steps(&self, ty: &Type, node: &Node<'_>, name: &str) -> Vec<Step> {
        match (ty, node) {
            (Type::Struct(record), _) => self.record_steps(record, node),
            (Type::Vec(item), _) => self.list_steps(item, node, name, false),
            (Type::Numbered(item), _) => self.list_steps(item, node, name, true),
            (Type::Keyed(_), Node::Tensor(stored)) => {
                let entry = format!("entry({:?}).or_default()", stored.key);
                vec![Step::call(entry, "tensor", Vec::new())]
            }
            (Type::LooseValues(keys), _) => {
                let insert = |key| format!("insert_value({key:?}, ()).unwrap()");
                keys.iter().map(|key| Step::call(insert(key), name, Vec::new())).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The steps that all items start with or end with become loops, and so do equal neighbours.
    fn list_steps(&self, item: &Type, node: &Node<'_>, name: &str, is_map: bool) -> Vec<Step> {
        let variable = names::singular(name);
        let items: Vec<_> =
            node.children().iter().map(|(_, child)| self.steps(item, child, &variable)).collect();
        let (first, start) = (&items[0], node.indices().map_or(0, |indices| indices[0]));
        let shortest = items.iter().map(Vec::len).min().filter(|_| items.len() > 1).unwrap_or(0);
        let leading =
            (0..shortest).take_while(|&n| items.iter().all(|it| it[n] == first[n])).count();
        let trailing = (1..=shortest - leading)
            .take_while(|n| items.iter().all(|it| it[it.len() - n] == first[first.len() - n]))
            .count();
        let each = |steps: &[Step]| {
            let (variable, steps) = (variable.clone(), steps.to_vec());
            (!steps.is_empty()).then(|| Step::here(Action::Each { is_map, variable, steps }))
        };

        let resize = format!("resize_with({}, {}::default)", items.len(), print::head(item, self));
        let mut all = vec![match is_map {
            true => Step::here(Action::Number(start..start + items.len())),
            false => Step::call(resize, name, Vec::new()),
        }];
        all.extend(each(&first[..leading]));
        let own: Vec<_> = items.iter().map(|it| &it[leading..it.len() - trailing]).collect();
        let mut index = start;
        for run in own.chunk_by(|a, b| a == b && !is_map) {
            let (steps, end) = (run[0].to_vec(), index + run.len());
            if run.len() > 1 {
                all.extend(each(&steps).map(|step| step.below(&format!("[{index}..{end}]"))));
            } else if !is_map {
                all.extend(steps.into_iter().map(|step| step.below(&format!("[{index}]"))));
            } else if !steps.is_empty() {
                all.push(Step::call(format!("entry({index}).or_default()"), &variable, steps));
            }
            index = end;
        }
        all.extend(each(&first[first.len() - trailing..]));
        all
    }
}

/// The statements that do `steps` to the variable `base`. `scope` has the names that are in use.
fn write(base: &str, steps: &[Step], scope: &Scope) -> Vec<String> {
    let mut lines = Vec::new();
    for group in steps.chunk_by(|a, b| a.path.first() == b.path.first()) {
        let path = &group[0].path;
        let common = (0..path.len())
            .take_while(|&n| group.iter().all(|step| step.path.get(n) == path.get(n)))
            .take_while(|&n| n == 0 || base.len() + path[..=n].concat().len() <= WIDEST_CHAIN)
            .count();
        if common == 0 || group.iter().all(|step| base.len() + step.width() <= WIDEST_CHAIN) {
            lines.extend(group.iter().flat_map(|step| step.write(base, scope)));
            continue;
        }

        // A variable for the part that they share keeps the lines short. A last field stays.
        let is_whole = group.len() == 1 && common == path.len() && common > 1;
        let shared = &path[..common - usize::from(is_whole)];
        let field =
            shared.iter().rfind(|access| access.starts_with('.')).map_or(base, |it| &it[1..]);
        let is_item = shared.last().is_some_and(|access| access.starts_with('['));
        let name = if is_item { names::singular(field) } else { field.into() };
        let (variable, scope) = declare(&name, scope);
        lines.push(format!("let {variable} = &mut {base}{};", shared.concat()));
        let shorten = |step: &Step| Step { path: step.path[shared.len()..].into(), ..step.clone() };
        lines.extend(write(&variable, &group.iter().map(shorten).collect::<Vec<_>>(), &scope));
    }
    lines
}

/// A variable that hides none that is still needed, and the scope in which it lives.
fn declare(name: &str, scope: &Scope) -> (String, Scope) {
    let mut scope = scope.clone();
    (scope.claim(&names::variable(name), "_"), scope)
}
