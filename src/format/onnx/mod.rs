//! The initialisers of an ONNX model, in the file itself or in others beside it.

mod external;
mod graph;
mod protobuf;
mod tensor;

use std::collections::HashMap;
use std::ops::Range;

use self::external::DataFiles;
use self::graph::Initializer;
use self::protobuf::Message;
use self::tensor::{Data, External, Tensor};
use super::Budget;
use super::scanner::Scanner;
use crate::catalog::{Blob, Catalog, Codec, Entry, Skipped, View};
use crate::dtype::{DType, byte_len};
use crate::error::{Quoted, Result, bail};
use crate::path::joined;
use crate::store::{Input, StorePath};

/// ONNX has no magic. A model starts with its small IR version, and then another of its fields.
pub(super) fn starts(head: &[u8]) -> bool {
    matches!(head, [0x08, 1..=31, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..])
}

pub(super) fn read(input: &Input, path: Option<&StorePath>, budget: &Budget) -> Result<Catalog> {
    let mut scanner = Scanner::new(input, budget);
    let model = graph::parse(Message(0..input.len()), &mut scanner, budget)?;
    let files = path.map(DataFiles::beside);
    let mut lister = Lister { scanner, files, catalog: Catalog::default() };

    let mut uses = HashMap::<&str, usize>::new();
    model.initializers.iter().for_each(|it| *uses.entry(&it.tensor.name).or_default() += 1);
    for Initializer { scope, tensor, is_sparse } in &model.initializers {
        // Only subgraphs can repeat a name, as the two branches of an `If` do.
        let scope = if uses[&*tensor.name] > 1 { &**scope } else { "" };
        let key = joined(scope, &tensor.name).replace('/', ".");
        budget.spend((size_of::<Entry>() + size_of::<Blob>() + key.len()) as u64)?;
        match is_sparse {
            true => lister.skip(&key, "sparse tensor".into(), true),
            false => lister.list(&key, tensor).map_err(|error| error.at(&key))?,
        }
    }
    // Constants are shapes and the like, unless the exporter has put the weights there too.
    let are_weights = model.initializers.is_empty();
    for (output, kind) in model.constants {
        lister.skip(&output.replace('/', "."), kind, are_weights);
    }
    Ok(Catalog { metadata: model.metadata.into_iter().collect(), ..lister.catalog })
}

struct Lister<'a> {
    scanner: Scanner<'a>,
    /// `None` for a model that has no path.
    files: Option<DataFiles<'a>>,
    catalog: Catalog,
}

impl Lister<'_> {
    fn skip(&mut self, key: &str, kind: String, is_tensor: bool) {
        self.catalog.skipped.push(Skipped { key: key.into(), kind, is_tensor });
    }

    fn list(&mut self, key: &str, tensor: &Tensor) -> Result<()> {
        let dtype = match tensor.dtype() {
            Ok(dtype) => dtype,
            Err(kind) => {
                self.skip(key, kind, !tensor.holds_strings());
                return Ok(());
            }
        };
        let len = byte_len(dtype, &tensor.shape)? as u64;
        let blob = match (tensor.data(dtype), &mut self.files) {
            (Data::Elements(runs), _) => self.gather(&runs)?,
            (Data::Varints(runs), _) => as_varints(self.gather(&runs)?, dtype, len)?,
            (Data::External(place), Some(files)) => {
                external_blob(place, len, files, &mut self.catalog.inputs)?
            }
            (Data::External(place), None) => {
                let file = Quoted(&place.location);
                let kind = format!("tensor in the file {file}, which needs the model's path");
                self.skip(key, kind, true);
                return Ok(());
            }
        };
        if blob.len != len {
            let (shape, found) = (&tensor.shape, blob.len);
            bail!(Format, "a {dtype} tensor of shape {shape:?} needs {len} bytes, and has {found}");
        }
        let view = View::dense(self.catalog.blobs.len(), 0, dtype, tensor.shape.clone());
        self.catalog.blobs.push(blob);
        self.catalog.push(key.into(), view);
        Ok(())
    }

    /// The runs as one blob. Writers pack a field into one run, but the format lets them split it,
    /// and then it is copied.
    fn gather(&mut self, runs: &[Range<u64>]) -> Result<Blob> {
        match runs {
            [] => return Ok(Blob::stored(0, 0)),
            [run] => return Ok(Blob::stored(run.start, run.end - run.start)),
            _ => {}
        }
        let mut bytes = Vec::new();
        for run in runs {
            self.scanner.position = run.start;
            bytes.extend_from_slice(self.scanner.take(run.end - run.start)?);
        }
        let blob = Blob::stored(0, bytes.len() as u64);
        self.catalog.inputs.push(Input::from_bytes(bytes));
        Ok(Blob { input: self.catalog.inputs.len(), ..blob })
    }
}

/// Has `stored` decode to `len` bytes. The integers are counted only when they are read.
fn as_varints(stored: Blob, dtype: DType, len: u64) -> Result<Blob> {
    const LONGEST_VARINT: u64 = 10;
    let (width, bytes) = (dtype.size(), stored.len);
    let count = len / width as u64;
    if !(count..=count.saturating_mul(LONGEST_VARINT)).contains(&bytes) {
        bail!(Format, "the tensor has {bytes} bytes of data, which cannot be its {count} numbers");
    }
    Ok(Blob { len, codec: Codec::Varints { stored: bytes, width }, ..stored })
}

fn external_blob(
    place: &External,
    needed: u64,
    files: &mut DataFiles<'_>,
    inputs: &mut Vec<Input>,
) -> Result<Blob> {
    let file = files.open(&place.location, inputs)?;
    let blob = Blob { input: file + 1, ..Blob::stored(place.offset, place.len.unwrap_or(needed)) };
    inputs[file].require(blob.end()).map_err(|error| error.context(&inputs[file]))?;
    Ok(blob)
}
