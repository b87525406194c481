//! A `TensorProto`: its name, its type, and where its data lies.

use std::ops::Range;

use super::protobuf::{Field, Message, WireType};
use crate::catalog::read::varint;
use crate::dtype::{DType, Shape};
use crate::error::{Quoted, Result, bail, err};
use crate::format::Budget;
use crate::format::scanner::Scanner;
use crate::limits;

const DIMS: u64 = 1;
const DATA_TYPE: u64 = 2;
const SEGMENT: u64 = 3;
const FLOAT_DATA: u64 = 4;
const INT32_DATA: u64 = 5;
const INT64_DATA: u64 = 7;
const NAME: u64 = 8;
const RAW_DATA: u64 = 9;
const DOUBLE_DATA: u64 = 10;
const UINT64_DATA: u64 = 11;
const EXTERNAL_DATA: u64 = 13;
const DATA_LOCATION: u64 = 14;

/// The `data_type` of strings.
const STRING: u64 = 8;

#[derive(Default)]
pub(super) struct Tensor {
    pub name: String,
    pub shape: Shape,
    data_type: u64,
    is_segment: bool,
    is_external: bool,
    external: External,
    raw: Option<Range<u64>>,
    /// The runs of numbers in the typed fields, each with its field's number.
    typed: Vec<(u64, Range<u64>)>,
}

/// The place of data in another file.
#[derive(Default)]
pub(super) struct External {
    pub location: String,
    pub offset: u64,
    pub len: Option<u64>,
}

pub(super) enum Data<'a> {
    /// Little-endian elements, in any number of runs.
    Elements(Vec<Range<u64>>),
    /// An integer for each element, or for each byte of packed ones.
    Varints(Vec<Range<u64>>),
    External(&'a External),
}

impl Tensor {
    pub fn parse(mut message: Message, scanner: &mut Scanner<'_>, budget: &Budget) -> Result<Self> {
        let mut tensor = Self::default();
        while let Some(field) = message.next(scanner)? {
            tensor.add(&field, scanner, budget).map_err(|error| error.at(&tensor.name))?;
        }
        Ok(tensor)
    }

    fn add(&mut self, field: &Field, scanner: &mut Scanner<'_>, budget: &Budget) -> Result<()> {
        let mut add_run = |single| {
            budget.spend(size_of::<(u64, Range<u64>)>() as u64)?;
            field.numbers(single).map(|run| self.typed.push((field.number, run)))
        };
        match field.number {
            FLOAT_DATA => add_run(WireType::Fixed32)?,
            DOUBLE_DATA => add_run(WireType::Fixed64)?,
            INT32_DATA | INT64_DATA | UINT64_DATA => add_run(WireType::Varint)?,
            RAW_DATA => self.raw = Some(field.of_type(WireType::Delimited)?),
            DIMS => self.add_axes(field.numbers(WireType::Varint)?, scanner)?,
            DATA_TYPE => self.data_type = field.integer(scanner)?,
            SEGMENT => self.is_segment = true,
            NAME => self.name = field.text(scanner)?,
            EXTERNAL_DATA => self.external.set(field.text_pair(scanner)?)?,
            DATA_LOCATION => self.is_external = field.integer(scanner)? == 1,
            _ => {}
        }
        Ok(())
    }

    fn add_axes(&mut self, lens: Range<u64>, scanner: &mut Scanner<'_>) -> Result<()> {
        scanner.position = lens.start;
        while scanner.position < lens.end {
            if self.shape.len() == limits::RANK {
                bail!(Limit, "a tensor has more than the limit of {} axes", limits::RANK);
            }
            let len = varint(|| scanner.byte())?.cast_signed();
            let len = len.try_into().map_err(|_| err!(Format, "a tensor has an axis of {len}"))?;
            self.shape.push(len);
        }
        Ok(())
    }

    pub fn holds_strings(&self) -> bool {
        self.data_type == STRING
    }

    /// Its dtype, or what kind of tensor it is if it cannot be read.
    pub fn dtype(&self) -> Result<DType, String> {
        let unreadable = |elements: &str| Err(format!("tensor of {elements}"));
        Ok(match self.data_type {
            _ if self.is_segment => return Err("segment of a larger tensor".into()),
            1 => DType::F32,
            2 => DType::U8,
            3 => DType::I8,
            4 => DType::U16,
            5 => DType::I16,
            6 => DType::I32,
            7 => DType::I64,
            STRING => return unreadable("strings"),
            9 => DType::Bool,
            10 => DType::F16,
            11 => DType::F64,
            12 => DType::U32,
            13 => DType::U64,
            14 => DType::C64,
            15 => DType::C128,
            16 => DType::BF16,
            17 => DType::F8E4M3,
            18 => DType::F8E4M3Fnuz,
            19 => DType::F8E5M2,
            20 => DType::F8E5M2Fnuz,
            21 => return unreadable("uint4"),
            22 => return unreadable("int4"),
            23 if !self.shape.iter().any(|len| len % 2 == 0) => {
                return unreadable("an odd number of f4 elements");
            }
            23 => DType::F4,
            24 => DType::F8E8M0,
            25 => return unreadable("uint2"),
            26 => return unreadable("int2"),
            other => return unreadable(&format!("the unknown ONNX type {other}")),
        })
    }

    pub fn data(&self, dtype: DType) -> Data<'_> {
        let runs = |wanted: u64| {
            let runs = self.typed.iter().filter(|&&(field, _)| field == wanted);
            runs.map(|(_, run)| run.clone()).collect()
        };
        match (&self.raw, dtype) {
            _ if self.is_external => Data::External(&self.external),
            (Some(raw), _) => Data::Elements(vec![raw.clone()]),
            (None, DType::F32 | DType::C64) => Data::Elements(runs(FLOAT_DATA)),
            (None, DType::F64 | DType::C128) => Data::Elements(runs(DOUBLE_DATA)),
            (None, DType::I64) => Data::Varints(runs(INT64_DATA)),
            (None, DType::U32 | DType::U64) => Data::Varints(runs(UINT64_DATA)),
            // Narrow floats are stored as their bits.
            (None, _) => Data::Varints(runs(INT32_DATA)),
        }
    }
}

impl External {
    fn set(&mut self, (name, text): (String, String)) -> Result<()> {
        let number = || {
            let wrong = |_| err!(Format, "the {name} of its data is {}, no number", Quoted(&text));
            text.parse().map_err(wrong)
        };
        match &*name {
            "offset" => self.offset = number()?,
            "length" => self.len = Some(number()?),
            "location" => self.location = text,
            _ => {}
        }
        Ok(())
    }
}
