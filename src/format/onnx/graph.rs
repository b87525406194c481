//! Finding the tensors in a model's graphs. The field numbers are those of `onnx.proto`.

use std::rc::Rc;

use super::protobuf::Message;
use super::tensor::Tensor;
use crate::error::{Quoted, Result, bail};
use crate::format::Budget;
use crate::format::scanner::Scanner;
use crate::limits;
use crate::path::joined;

#[derive(Default)]
pub(super) struct Model {
    pub initializers: Vec<Initializer>,
    /// The output of each node that holds a tensor, and what that tensor is.
    pub constants: Vec<(String, String)>,
    pub metadata: Vec<(String, String)>,
}

pub(super) struct Initializer {
    /// The nodes and attributes that lead to its graph. It is empty for the main one.
    pub scope: Rc<str>,
    pub tensor: Tensor,
    pub is_sparse: bool,
}

pub(super) fn parse(message: Message, scanner: &mut Scanner<'_>, budget: &Budget) -> Result<Model> {
    let mut walk = Walk { scanner, budget, model: Model::default(), depth: 0 };
    walk.model(message)?;
    Ok(walk.model)
}

struct Walk<'a, 'b> {
    scanner: &'b mut Scanner<'a>,
    budget: &'b Budget,
    model: Model,
    /// The graphs around the current place.
    depth: usize,
}

impl Walk<'_, '_> {
    fn model(&mut self, mut message: Message) -> Result<()> {
        const GRAPH: u64 = 7;
        const METADATA_PROPS: u64 = 14;
        const TRAINING_INFO: u64 = 20;
        const FUNCTIONS: u64 = 25;

        let mut has_graph = false;
        while let Some(field) = message.next(self.scanner)? {
            has_graph |= field.number == GRAPH;
            match field.number {
                GRAPH => self.graph(field.message()?, "")?,
                METADATA_PROPS => {
                    self.budget.spend(size_of::<(String, String)>() as u64)?;
                    self.model.metadata.push(field.text_pair(self.scanner)?);
                }
                TRAINING_INFO => self.training_info(field.message()?)?,
                FUNCTIONS => self.function(field.message()?)?,
                _ => {}
            }
        }
        if !has_graph {
            bail!(Format, "the ONNX model is truncated or damaged: it has no graph");
        }
        Ok(())
    }

    fn training_info(&mut self, mut message: Message) -> Result<()> {
        const INITIALIZATION: u64 = 1;
        const ALGORITHM: u64 = 2;

        while let Some(field) = message.next(self.scanner)? {
            match field.number {
                INITIALIZATION => self.graph(field.message()?, "initialization")?,
                ALGORITHM => self.graph(field.message()?, "algorithm")?,
                _ => {}
            }
        }
        Ok(())
    }

    fn function(&mut self, mut message: Message) -> Result<()> {
        const NAME: u64 = 1;
        const NODE: u64 = 7;

        let mut name = String::new();
        while let Some(field) = message.next(self.scanner)? {
            match field.number {
                NAME => name = field.text(self.scanner)?,
                NODE => self.node(field.message()?, &name)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn graph(&mut self, mut message: Message, scope: &str) -> Result<()> {
        const NODE: u64 = 1;
        const INITIALIZER: u64 = 5;
        const SPARSE_INITIALIZER: u64 = 15;

        if self.depth == limits::NESTING {
            bail!(Limit, "the graphs are nested more than {} levels deep", limits::NESTING);
        }
        self.depth += 1;
        let scope = Rc::<str>::from(scope);
        while let Some(field) = message.next(self.scanner)? {
            let (tensor, is_sparse) = match field.number {
                INITIALIZER => (field.message()?, false),
                SPARSE_INITIALIZER => (self.sparse_values(field.message()?)?, true),
                NODE => {
                    self.node(field.message()?, &scope)?;
                    continue;
                }
                _ => continue,
            };
            if self.model.initializers.len() == limits::TENSORS {
                bail!(Limit, "it has more than the limit of {} keys", limits::TENSORS);
            }
            self.budget.spend(size_of::<Initializer>() as u64)?;
            let tensor = Tensor::parse(tensor, self.scanner, self.budget)?;
            self.model.initializers.push(Initializer { scope: scope.clone(), tensor, is_sparse });
        }
        self.depth -= 1;
        Ok(())
    }

    /// The tensor of a sparse tensor's values, which bears its name.
    fn sparse_values(&mut self, mut message: Message) -> Result<Message> {
        const VALUES: u64 = 1;

        while let Some(field) = message.next(self.scanner)? {
            if field.number == VALUES {
                return field.message();
            }
        }
        bail!(Format, "the file is damaged: a sparse initialiser has no values")
    }

    /// A node goes by its first output, since its own name is optional. Writers put fields in the
    /// order of their numbers, so that and the operator come before the attributes.
    fn node(&mut self, mut message: Message, scope: &str) -> Result<()> {
        const OUTPUT: u64 = 2;
        const OP_TYPE: u64 = 4;
        const ATTRIBUTE: u64 = 5;

        let (mut output, mut operator) = (String::new(), String::new());
        while let Some(field) = message.next(self.scanner)? {
            match field.number {
                OUTPUT if output.is_empty() => output = field.text(self.scanner)?,
                OP_TYPE => operator = field.text(self.scanner)?,
                ATTRIBUTE => self.attribute(field.message()?, scope, &output, &operator)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn attribute(
        &mut self,
        mut message: Message,
        scope: &str,
        output: &str,
        operator: &str,
    ) -> Result<()> {
        const NAME: u64 = 1;
        const TENSOR: u64 = 5;
        const GRAPH: u64 = 6;
        const TENSORS: u64 = 10;
        const GRAPHS: u64 = 11;
        const SPARSE_TENSOR: u64 = 22;
        const SPARSE_TENSORS: u64 = 23;

        let (mut name, mut graphs) = (String::new(), 0_u64);
        while let Some(field) = message.next(self.scanner)? {
            match field.number {
                NAME => name = field.text(self.scanner)?,
                GRAPH | GRAPHS => {
                    let mut inner = joined(&joined(scope, output), &name).into_owned();
                    if field.number == GRAPHS {
                        inner = format!("{inner}.{graphs}");
                        graphs += 1;
                    }
                    self.budget.spend(inner.len() as u64)?;
                    self.graph(field.message()?, &inner)?;
                }
                TENSOR | TENSORS | SPARSE_TENSOR | SPARSE_TENSORS => {
                    let kind = format!("tensor in a {} node, and no initialiser", Quoted(operator));
                    self.budget
                        .spend((size_of::<[String; 2]>() + output.len() + kind.len()) as u64)?;
                    self.model.constants.push((output.into(), kind));
                }
                _ => {}
            }
        }
        Ok(())
    }
}
