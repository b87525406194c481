//! The stack machine that a pickle is a program for, in the binary protocols, 1 to 5.

use super::{Constructor, Items, Name, Object, Pickle, Value, op};
use crate::error::{Error, Result, err};

enum Fault {
    /// The bytes ended.
    Short,
    Bad(Error),
}

fn bad(what: &str) -> Fault {
    Fault::Bad(err!(Format, "the pickle is damaged: {what}"))
}

/// An opcode makes at most one value, which lies on the stack and then in a container.
const STEP_BYTES: usize = 2 * size_of::<Value<'_>>();

struct Machine<'a> {
    rest: &'a [u8],
    /// The memory that this run has taken.
    cost: usize,
    steps: usize,
    stack: Vec<Value<'a>>,
    /// The stack's height at each open `MARK`.
    marks: Vec<usize>,
    memo: Vec<Option<Value<'a>>>,
    pickle: Pickle<'a>,
}

/// Fills `pickle`, which is empty, from the front of `bytes`.
pub(super) fn run<'a>(bytes: &'a [u8], pickle: Pickle<'a>) -> Result<Option<Pickle<'a>>> {
    let (stack, marks, memo) = (Vec::new(), Vec::new(), Vec::new());
    let mut machine = Machine { rest: bytes, cost: 0, steps: 0, stack, marks, memo, pickle };
    let result = machine.run();
    let Machine { rest, cost, pickle, .. } = machine;
    let len = bytes.len() - rest.len();
    match result {
        Ok(root) => pickle.spend(cost).map(|()| Some(Pickle { root, len, ..pickle })),
        // This run is not charged, since the caller may try again with more of the file.
        Err(Fault::Short) => Ok(None),
        Err(Fault::Bad(error)) => Err(error.context(format_args!("near byte {len}"))),
    }
}

impl<'a> Machine<'a> {
    fn run(&mut self) -> Result<Value<'a>, Fault> {
        let affordable = self.pickle.affordable();
        loop {
            self.steps += 1;
            self.cost += STEP_BYTES;
            if self.cost as u64 > affordable {
                self.pickle.spend(self.cost).map_err(Fault::Bad)?;
            }
            match self.array()? {
                [op::STOP] => return self.pop(),
                [code] => self.step(code)?,
            }
        }
    }

    /// Runs the opcodes that make no value, and leaves the others to [`Self::make`].
    fn step(&mut self, code: u8) -> Result<(), Fault> {
        match code {
            op::PROTO => {
                if let version @ 6.. = self.number::<1>()? {
                    return Err(Fault::Bad(err!(Format, "pickle protocol {version} is unknown")));
                }
            }
            op::FRAME => _ = self.number::<8>()?,
            op::MARK => self.marks.push(self.stack.len()),
            op::POP if self.marks.last() == Some(&self.stack.len()) => _ = self.marks.pop(),
            op::POP => _ = self.pop()?,
            op::POP_MARK => self.mark().map(|mark| self.stack.truncate(mark))?,
            op::BINPUT => self.number::<1>().and_then(|index| self.put(index))?,
            op::LONG_BINPUT => self.number::<4>().and_then(|index| self.put(index))?,
            op::MEMOIZE => self.put(self.memo.len())?,
            op::APPEND => self.last(1).and_then(|from| self.extend(from, false))?,
            op::SETITEM => self.last(2).and_then(|from| self.extend(from, true))?,
            op::APPENDS | op::ADDITEMS => self.mark().and_then(|from| self.extend(from, false))?,
            op::SETITEMS => self.mark().and_then(|from| self.extend(from, true))?,
            op::BUILD => {
                let state = self.pop()?;
                let object = self.object_below(self.stack.len())?;
                self.pickle.objects[object].state = state;
            }
            _ => self.make(code).map(|value| self.stack.push(value))?,
        }
        Ok(())
    }

    fn make(&mut self, code: u8) -> Result<Value<'a>, Fault> {
        Ok(match code {
            op::NONE => Value::None,
            op::NEWTRUE | op::NEWFALSE => Value::Bool(code == op::NEWTRUE),
            op::BININT1 => Value::Int(self.number::<1>()? as i64),
            op::BININT2 => Value::Int(self.number::<2>()? as i64),
            op::BININT => Value::Int(i32::from_le_bytes(self.array()?).into()),
            op::LONG1 => long(self.counted::<1>()?),
            op::LONG4 => long(self.counted::<4>()?),
            // Python 2 writes integers of more than 32 bits as text, and protocol 1 its bools.
            op::INT => match self.line()? {
                digits @ ("00" | "01") => Value::Bool(digits == "01"),
                digits => Value::Int(digits.parse().map_err(|_| bad("a number is not one"))?),
            },
            op::LONG => {
                let digits = self.line()?.trim_end_matches('L');
                if !digits.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit()) {
                    return Err(bad("a number is not one"));
                }
                digits.parse().map_or(Value::Digits(digits), Value::Int)
            }
            op::BINFLOAT => Value::Float(f64::from_be_bytes(self.array()?)),
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => string(self.counted::<1>()?),
            op::BINUNICODE | op::BINSTRING => string(self.counted::<4>()?),
            op::BINUNICODE8 => string(self.counted::<8>()?),
            op::SHORT_BINBYTES => Value::Bytes(self.counted::<1>()?),
            op::BINBYTES => Value::Bytes(self.counted::<4>()?),
            op::BINBYTES8 | op::BYTEARRAY8 => Value::Bytes(self.counted::<8>()?),

            op::DUP => self.stack[self.last(1)?],
            op::BINGET => self.number::<1>().and_then(|index| self.get(index))?,
            op::LONG_BINGET => self.number::<4>().and_then(|index| self.get(index))?,

            op::EMPTY_TUPLE => Value::Tuple(0, 0),
            op::TUPLE1..=op::TUPLE3 => self.tuple(self.last(usize::from(code - op::TUPLE1) + 1)?),
            op::TUPLE | op::FROZENSET => self.mark().map(|from| self.tuple(from))?,
            op::EMPTY_LIST | op::EMPTY_SET => {
                self.add(Constructor::Literal, Items::Seq(Vec::new()))
            }
            op::EMPTY_DICT => self.add(Constructor::Literal, Items::Map(Vec::new())),
            _ => self.constructor(code).map(|constructor| self.add(constructor, Items::None))?,
        })
    }

    fn constructor(&mut self, code: u8) -> Result<Constructor<'a>, Fault> {
        Ok(match code {
            op::GLOBAL => Constructor::Global(Name(self.line()?, self.line()?)),
            op::STACK_GLOBAL => match (self.pop()?, self.pop()?) {
                (Value::Str(name), Value::Str(module)) => Constructor::Global(Name(module, name)),
                _ => return Err(bad("a global's name is not a string")),
            },
            op::EXT1..=op::EXT4 => {
                self.take(1 << (code - op::EXT1))?;
                Constructor::Global(Name("copyreg", "extension"))
            }
            op::BINPERSID => Constructor::Persistent(self.pop()?),
            op::REDUCE | op::NEWOBJ | op::NEWOBJ_EX => {
                if code == op::NEWOBJ_EX {
                    self.pop()?;
                }
                let arguments = self.pop()?;
                Constructor::Call(self.pop()?, arguments)
            }
            op::OBJ => {
                let class = self.mark()?;
                let arguments = self.tuple((class + 1).min(self.stack.len()));
                Constructor::Call(self.pop()?, arguments)
            }
            // The first opcode that only protocol 0 has is one of these: a dict, a list or a memo.
            b'd' | b'l' | b'p' if self.steps <= 3 => {
                let advice = "save it again with `pickle_protocol=2`";
                return Err(Fault::Bad(err!(Format, "pickle protocol 0 cannot be read; {advice}")));
            }
            _ => {
                return Err(bad(&format!(
                    "{code:#04x} is not an opcode that a checkpoint can have"
                )));
            }
        })
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8], Fault> {
        self.rest.split_off(..len).ok_or(Fault::Short)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(Fault::Short)?;
        self.rest = rest;
        Ok(*bytes)
    }

    /// An unsigned little-endian number of `N` bytes.
    fn number<const N: usize>(&mut self) -> Result<usize, Fault> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.array::<N>()?);
        Ok(usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX))
    }

    /// Bytes after their count.
    fn counted<const N: usize>(&mut self) -> Result<&'a [u8], Fault> {
        self.number::<N>().and_then(|len| self.take(len))
    }

    fn line(&mut self) -> Result<&'a str, Fault> {
        let len = self.rest.iter().position(|&byte| byte == b'\n').ok_or(Fault::Short)?;
        str::from_utf8(&self.take(len + 1)?[..len]).map_err(|_| bad("a name is not UTF-8"))
    }

    /// Where the top `count` values start. None of them may lie under an open mark.
    fn last(&self, count: usize) -> Result<usize, Fault> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let from = self.stack.len().checked_sub(count).filter(|&from| from >= floor);
        from.ok_or_else(|| bad("its stack runs empty"))
    }

    fn pop(&mut self) -> Result<Value<'a>, Fault> {
        self.last(1).map(|top| self.stack.swap_remove(top))
    }

    fn mark(&mut self) -> Result<usize, Fault> {
        self.marks.pop().ok_or_else(|| bad("a mark is missing"))
    }

    fn put(&mut self, index: usize) -> Result<(), Fault> {
        // Picklers count their slots upwards, so a far one only asks for memory.
        if index > self.steps + usize::from(u8::MAX) {
            return Err(bad("it skips ahead in its memo"));
        }
        if index >= self.memo.len() {
            self.memo.resize(index + 1, None);
        }
        self.memo[index] = Some(self.stack[self.last(1)?]);
        Ok(())
    }

    fn get(&self, index: usize) -> Result<Value<'a>, Fault> {
        self.memo.get(index).copied().flatten().ok_or_else(|| bad("it reads an empty memo slot"))
    }

    fn tuple(&mut self, from: usize) -> Value<'a> {
        let items = &mut self.pickle.tuple_items;
        let start = items.len();
        items.extend(self.stack.drain(from..));
        Value::Tuple(start, items.len())
    }

    fn add(&mut self, constructor: Constructor<'a>, items: Items<'a>) -> Value<'a> {
        self.cost += size_of::<Object<'_>>();
        self.pickle.objects.push(Object { constructor, state: Value::None, items });
        Value::Object(self.pickle.objects.len() - 1)
    }

    fn object_below(&self, height: usize) -> Result<usize, Fault> {
        match self.stack[..height].last() {
            Some(&Value::Object(index)) => Ok(index),
            _ => Err(bad("it adds to something that is not an object")),
        }
    }

    /// Moves the values from `from` up into the object below them.
    fn extend(&mut self, from: usize, keyed: bool) -> Result<(), Fault> {
        let object = self.object_below(from)?;
        let new = self.stack.drain(from..);
        match (&mut self.pickle.objects[object].items, keyed) {
            (_, true) if new.len() % 2 == 1 => return Err(bad("a key lacks its value")),
            (Items::Seq(items), false) | (Items::Map(items), true) => items.extend(new),
            (items @ Items::None, false) => *items = Items::Seq(new.collect()),
            (items @ Items::None, true) => *items = Items::Map(new.collect()),
            _ => return Err(bad("it uses one object as a list and as a dict")),
        }
        Ok(())
    }
}

/// Python 2's strings, and Python 3's lone surrogates, need not be UTF-8.
fn string(bytes: &[u8]) -> Value<'_> {
    str::from_utf8(bytes).map_or(Value::Bytes(bytes), Value::Str)
}

fn long(bytes: &[u8]) -> Value<'_> {
    super::python::sign_extended(bytes)
        .map_or(Value::Long(bytes), |bytes| Value::Int(i64::from_le_bytes(bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Budget;
    use crate::value::Plain;

    #[test]
    fn each_malformed_program_names_its_fault() {
        let cases: [(&[u8], &str); 15] = [
            (b".", "stack runs empty"),
            (b"N(\x85.", "stack runs empty"),
            (b"(o.", "stack runs empty"),
            (b"Nt.", "mark is missing"),
            (b"h\x00.", "empty memo slot"),
            (b"Nr\xff\xff\xff\xff.", "skips ahead"),
            (b"NNa.", "not an object"),
            (b"(Ne.", "not an object"),
            (b"}(Nu.", "lacks its value"),
            (b"]NNs.", "as a list and as a dict"),
            (b"NN\x93.", "not a string"),
            (b"Ix\n.", "number"),
            (b"(dp0\n.", "protocol 0"),
            (b"\x80\x06N.", "protocol 6"),
            (b"N\xff.", "near byte 2: the pickle is damaged: 0xff"),
        ];
        for (bytes, expected) in cases {
            let message =
                Pickle::parse(bytes, &Budget::default()).err().expect(expected).to_string();
            assert!(message.contains(expected), "{expected}: {message}");
        }
    }

    #[test]
    fn a_length_past_the_end_is_short_and_allocates_nothing() {
        for bytes in [
            &b""[..],
            b"N",
            b"cos",
            b"X\xff\xff\xff\xff.",
            b"\x8e\xff\xff\xff\xff\xff\xff\xff\xff.",
        ] {
            assert!(Pickle::parse(bytes, &Budget::default()).unwrap().is_none());
        }
    }

    #[test]
    fn integers_keep_their_sign_at_every_width() {
        let widest = [&b"\x8a\x11"[..], &[0xff; 16], b"\0."].concat();
        let cases: [(&[u8], Plain); 9] = [
            (b"M\xff\xff.", Plain::Int(65535)),
            (b"J\xfe\xff\xff\xff.", Plain::Int(-2)),
            (b"\x8a\0.", Plain::Int(0)),
            (b"\x8a\x02\x00\x80.", Plain::Int(-32768)),
            (b"L5000000000L\n.", Plain::Int(5_000_000_000)),
            (b"I-5000000000\n.", Plain::Int(-5_000_000_000)),
            (b"\x8a\x09\0\0\0\0\0\0\0\0\xff.", Plain::Int(-(1 << 64))),
            (b"L-18446744073709551616L\n.", Plain::Int(-(1 << 64))),
            (&widest, Plain::Huge(u128::MAX)),
        ];
        for (bytes, expected) in cases {
            let budget = Budget::default();
            let pickle = Pickle::parse(bytes, &budget).unwrap().unwrap();
            assert_eq!(pickle.scalar(pickle.root), Some(expected));
        }
    }
}
