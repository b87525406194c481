//! A shortcut for headers as writers spell them: no spaces, no escapes, and the fields in order.
//!
//! For small tensors the header takes longer than the data. Without this, the comparison's load of
//! 10,000 of them takes 13% longer. It gives up at anything unusual, and leaves every error to the
//! JSON parser.

use std::ops::Range;

use super::header::{Header, Info, METADATA};
use crate::dtype::Shape;
use crate::error::Result;
use crate::memory::grow_to;
use crate::store::Input;

/// Bytes looked at in one go. Reusing them saves the page faults for a copy of the whole header.
const WINDOW: u64 = 64 << 10;

/// The header in `text`, unless it needs the full parser.
pub(super) fn parse(input: &Input, text: Range<u64>) -> Result<Option<Header>> {
    parse_in_windows(input, text, WINDOW)
}

fn parse_in_windows(input: &Input, text: Range<u64>, window: u64) -> Result<Option<Header>> {
    let (mut header, mut buffer) = (Header::default(), Vec::new());
    let (mut at, mut lead) = (text.start, "{\"");
    loop {
        let bytes = grow_to(&mut buffer, window.min(text.end - at) as usize)?;
        input.read_at(at, bytes)?;
        // A window may end inside a character.
        let whole =
            str::from_utf8(bytes).or_else(|cut| str::from_utf8(&bytes[..cut.valid_up_to()]));
        let whole = whole.unwrap_or_default();

        let mut rest = whole;
        while let Some(after) = Scanner(rest).member(lead, &mut header) {
            (rest, lead) = (after, ",\"");
        }
        if at + whole.len() as u64 == text.end {
            let is_closed = lead == ",\"" && rest.trim_end_matches(' ') == "}";
            return Ok(is_closed.then_some(header));
        }
        if rest.len() == whole.len() {
            return Ok(None);
        }
        at += (whole.len() - rest.len()) as u64;
    }
}

/// The text that is left. Each step gives `None` if that does not start as expected.
struct Scanner<'a>(&'a str);

impl<'a> Scanner<'a> {
    /// Adds one key and its value to `header`, and gives the text after them.
    fn member(mut self, lead: &str, header: &mut Header) -> Option<&'a str> {
        self.skip(lead)?;
        let key = self.string()?;
        if key == METADATA {
            self.skip("\":")?;
            let mut values = serde_json::Deserializer::from_str(self.0).into_iter();
            let metadata = values.next()?.ok()?;
            return header.set_metadata(metadata).then(|| &self.0[values.byte_offset()..]);
        }
        self.skip("\":{\"dtype\":\"")?;
        let dtype = self.string()?.into();
        self.skip("\",\"shape\":[")?;
        let shape = self.shape()?;
        self.skip("],\"data_offsets\":[")?;
        let start = self.number()?;
        self.skip(",")?;
        let end = self.number()?;
        self.skip("]}")?;
        header.add(key.into(), Info { dtype, shape, data_offsets: [start, end] });
        Some(self.0)
    }

    #[inline(always)]
    fn skip(&mut self, expected: &str) -> Option<()> {
        self.0 = self.0.strip_prefix(expected)?;
        Some(())
    }

    /// All before the first byte that does not stand for itself in a string.
    fn string(&mut self) -> Option<&'a str> {
        let len = self.0.bytes().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
        let string;
        (string, self.0) = self.0.split_at(len);
        Some(string)
    }

    fn shape(&mut self) -> Option<Shape> {
        let mut shape = Shape::new();
        while !self.0.starts_with(']') {
            if !shape.is_empty() {
                self.skip(",")?;
            }
            shape.push(self.number()?.try_into().ok()?);
        }
        Some(shape)
    }

    #[inline]
    fn number(&mut self) -> Option<u64> {
        let (mut number, mut digits) = (0_u64, 0);
        for digit in self.0.bytes().take_while(u8::is_ascii_digit) {
            number = number.wrapping_mul(10).wrapping_add((digit - b'0').into());
            digits += 1;
        }
        // Nineteen digits cannot overflow, and JSON allows no leading zero.
        let is_valid = digits == 1 || (2..=19).contains(&digits) && !self.0.starts_with('0');
        self.0 = &self.0[digits..];
        is_valid.then_some(number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Catalog;

    const TEXT: &str = concat!(
        r#"{"a":{"dtype":"F32","shape":[2,10],"data_offsets":[0,80]},"__metadata__":{"k":"\n"},"#,
        r#""größe":{"dtype":"U8","shape":[],"data_offsets":[80,81]},"#,
        r#""z":{"dtype":"C64","shape":[0],"data_offsets":[81,1844674407370955162]}}  "#,
    );

    /// What the shortcut and the full parser make of `text`.
    fn both(text: &[u8], window: u64) -> [Option<String>; 2] {
        let (input, all) = (Input::from_bytes(text.to_vec()), 0..text.len() as u64);
        let short = parse_in_windows(&input, all.clone(), window).unwrap();
        // A catalog prints only its name and its length.
        let describe = |header: Header| {
            let Catalog { entries, metadata, .. } = &header.catalog;
            format!("{header:?} {entries:?} {metadata:?}")
        };
        [short, super::super::parse(&input, all).ok()].map(|header| header.map(describe))
    }

    #[test]
    fn a_usual_header_takes_the_shortcut_wherever_a_window_ends() {
        for window in 80..=TEXT.len() as u64 {
            let [short, full] = both(TEXT.as_bytes(), window);
            assert!(short.is_some() && short == full, "{window}: {short:?}");
        }
    }

    #[test]
    fn the_shortcut_agrees_with_the_full_parser_or_gives_up() {
        let twice = TEXT.replacen('{', r#"{"__metadata__":null,"#, 1);
        let mut texts = vec![twice.into_bytes(), b"}".into(), b"{}".into(), Vec::new()];
        for at in 0..TEXT.len() {
            let (before, after) = TEXT.as_bytes().split_at(at);
            texts.extend([before.to_vec(), [before, &after[1..]].concat()]);
            for byte in *b"09-.e,:\"\\[]{} \n\0\x7f\xff" {
                texts.extend([after, &after[1..]].map(|after| [before, &[byte], after].concat()));
            }
        }
        let mut taken = 0;
        for text in &texts {
            for window in [90, WINDOW] {
                let [short, full] = both(text, window);
                assert!(short.is_none() || short == full, "{}", text.escape_ascii());
                taken += usize::from(short.is_some());
            }
        }
        assert!(taken > 100, "only {taken} of the changed headers took the shortcut");
    }
}
