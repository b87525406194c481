//! Turning a dataset's header into a tensor, a value, or the reason why it is neither.

use std::sync::Arc;

use super::block::Block;
use super::datatype::{Datatype, Number, Text};
use super::file::File;
use super::header::{Header, Kind};
use super::heap::GlobalHeap;
use super::layout::{self, ChunkLayout, Dataspace, Layout};
use super::{attribute, chunks};
use crate::catalog::{Blob, Chunked, Codec, View};
use crate::dtype::{DType, Shape, byte_len};
use crate::error::{Quoted, Result, bail, err};
use crate::value::Plain;

pub(super) enum Content {
    /// The view is of the blob, whatever number that gets.
    Tensor(Blob, View),
    Value(Plain),
    Unreadable {
        kind: String,
        is_tensor: bool,
    },
}

pub(super) struct Dataset<'a> {
    pub file: &'a File<'a>,
    pub header: &'a Header,
}

impl Dataset<'_> {
    pub fn content(&self, heap: &mut GlobalHeap) -> Result<Content> {
        let Self { file, header } = *self;
        // Chainer stores a parameter that has no shape yet with a null dataspace.
        let Some(space) = Dataspace::parse(file, self.message(Kind::Dataspace)?)? else {
            return Ok(Content::Value(Plain::Null));
        };
        if header.has(Kind::ExternalFiles) {
            return Ok(unreadable("dataset whose data lies in other files".into()));
        }
        let layout = Layout::parse(self.message(Kind::Layout)?)?;
        let number = match Datatype::parse(&mut self.message(Kind::Datatype)?)? {
            Datatype::Number(number) => number,
            Datatype::Text(text) => return self.string(text, &space, &layout, heap),
            Datatype::Unreadable(elements) => {
                return Ok(unreadable(format!("dataset of {elements}")));
            }
            // Keras names a type that HDF5 lacks, such as `bfloat16`, in an attribute.
            Datatype::Opaque(size) => match attribute::string(file, heap, header, "dtype")? {
                Some(name) => match DType::from_numpy_name(&name).filter(|it| it.size() == size) {
                    Some(dtype) => Number { dtype, big_endian: false },
                    None => return Ok(unreadable(format!("dataset of dtype {}", Quoted(&name)))),
                },
                None => return Ok(unreadable("dataset of an opaque type with no name".into())),
            },
        };
        self.tensor(number, space, layout)
    }

    fn message(&self, kind: Kind) -> Result<Block> {
        let missing = || err!(Format, "the file is damaged: the dataset's header is incomplete");
        self.header.find(self.file, kind)?.ok_or_else(missing)
    }

    /// A single string is a value.
    fn string(
        &self,
        text: Text,
        space: &Dataspace,
        layout: &Layout,
        heap: &mut GlobalHeap,
    ) -> Result<Content> {
        let (&Layout::Contiguous { start, len }, []) = (layout, &space.shape[..]) else {
            return Ok(Content::Unreadable { kind: "dataset of strings".into(), is_tensor: false });
        };
        let mut element = self.file.read("string", start, len)?;
        Ok(Content::Value(Plain::Str(text.decode(self.file, heap, &mut element)?)))
    }

    fn tensor(&self, number: Number, space: Dataspace, layout: Layout) -> Result<Content> {
        let Number { dtype, big_endian } = number;
        let needed = byte_len(dtype, &space.shape)?;
        let blob = match layout {
            Layout::Unreadable(kind) => return Ok(unreadable(kind.into())),
            _ if needed == 0 => Blob::stored(0, 0),
            Layout::Contiguous { start, len } if len == needed as u64 => Blob::stored(start, len),
            Layout::Contiguous { len, .. } => {
                let shape = &space.shape;
                bail!(
                    Format,
                    "a {dtype} dataset of shape {shape:?} needs {needed} bytes, and has {len}"
                )
            }
            // It reads like a flat dataset none of whose chunks were written.
            Layout::Unwritten => {
                let [shape, chunk_shape] =
                    [needed / dtype.size(), 1].map(|len| Shape::from_elem(len, 1));
                chunked_blob(self.empty_array(dtype, shape, chunk_shape)?, needed)
            }
            Layout::Chunked(layout) => match self.chunked_array(dtype, &space, &layout)? {
                Ok(array) => chunked_blob(array, needed),
                Err(filter) => {
                    return Ok(unreadable(format!("dataset that is encoded with {filter}")));
                }
            },
        };
        Ok(Content::Tensor(blob, View { big_endian, ..View::dense(0, 0, dtype, space.shape) }))
    }

    /// The array with its chunks, or the name of a filter that cannot be undone.
    fn chunked_array(
        &self,
        dtype: DType,
        space: &Dataspace,
        layout: &ChunkLayout,
    ) -> Result<Result<Chunked, String>> {
        let (shape, chunk_shape) = (&space.shape, &layout.chunk_shape);
        if shape.len() != chunk_shape.len() {
            bail!(Format, "the file is damaged: shape {shape:?} has chunks of {chunk_shape:?}");
        }
        byte_len(dtype, chunk_shape)?;
        let mut array = self.empty_array(dtype, shape.clone(), chunk_shape.clone())?;
        if let Some(message) = self.header.find(self.file, Kind::Filters)? {
            match layout::filters(message)? {
                Ok(filters) => array.filters = filters,
                Err(name) => return Ok(Err(name)),
            }
        }
        array.chunks = chunks::list(self.file, &array, layout, &space.limits)?;
        Ok(Ok(array))
    }

    fn empty_array(&self, dtype: DType, shape: Shape, chunk_shape: Shape) -> Result<Chunked> {
        let fill = layout::fill_value(self.file, self.header, dtype.size())?;
        Ok(Chunked { shape, chunk_shape, fill, filters: Vec::new(), chunks: Vec::new() })
    }
}

fn chunked_blob(array: Chunked, len: usize) -> Blob {
    let start = array.chunks.iter().map(|chunk| chunk.start).min().unwrap_or(0);
    Blob { codec: Codec::Chunks(Arc::new(array)), ..Blob::stored(start, len as u64) }
}

fn unreadable(kind: String) -> Content {
    Content::Unreadable { kind, is_tensor: true }
}
