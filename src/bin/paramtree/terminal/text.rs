//! Keys, numbers and bars as text.

use paramtree::ByteSize;
use unicode_width::UnicodeWidthChar;

/// Whether a terminal shows `c` and does nothing else. Controls and bidirectional marks fail.
fn is_inert(c: char) -> bool {
    matches!(c, '"' | '\'' | '\\') || c.escape_debug().len() == 1
}

/// Makes a stranger's text safe to show.
pub fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_inert(c) { safe.push(c) } else { safe.extend(c.escape_debug()) }
    }
    safe
}

/// Escapes what JSON allows in a string but a terminal would act on. The meaning stays the same.
pub fn escape_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c == '\n' || is_inert(c) {
            safe.push(c);
        } else {
            safe.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    safe
}

/// A key or a part of one, which may be empty or absurdly long.
pub fn key(key: &str) -> String {
    if key.is_empty() { "\"\"".into() } else { cut(&escape(key), 200) }
}

/// Splits `text` after as many characters as fit in `columns`, but at least one.
pub fn split(text: &str, columns: usize) -> (&str, &str) {
    let mut used = 0;
    let overflow = text.char_indices().find(|&(at, c)| {
        used += c.width().unwrap_or(0);
        at > 0 && used > columns
    });
    text.split_at(overflow.map_or(text.len(), |(at, _)| at))
}

pub fn cut(text: &str, columns: usize) -> String {
    match split(text, columns) {
        (all, "") => all.into(),
        _ => format!("{}…", split(text, columns.saturating_sub(1)).0),
    }
}

/// Breaks a line at spaces, indents all but the first part, and ends each with a newline.
pub fn wrap(line: &str, columns: usize, indent: usize) -> String {
    let (mut wrapped, mut rest, mut margin) = (String::new(), line, 0);
    loop {
        let (fits, over) = split(rest, columns.saturating_sub(margin));
        let space = fits.rfind(' ').filter(|&at| !fits[..at].trim().is_empty());
        let end = space.filter(|_| !over.is_empty() && !over.starts_with(' '));
        let (part, after) = rest.split_at(end.unwrap_or(fits.len()));
        wrapped += &format!("{:margin$}{}\n", "", part.trim_end());
        (rest, margin) = (after.trim_start(), indent);
        if rest.is_empty() {
            return wrapped;
        }
    }
}

pub fn bytes(bytes: u64) -> String {
    ByteSize::from(bytes).to_string()
}

/// `1 tensor`, `160 tensors`, `124.4 M elements`.
pub fn count(count: u64, noun: &str) -> String {
    let scaled = |unit: f64| count as f64 / unit;
    match count {
        1 => format!("1 {noun}"),
        ..1_000_000 => format!("{count} {noun}s"),
        1_000_000..1_000_000_000 => format!("{:.1} M {noun}s", scaled(1e6)),
        _ => format!("{:.1} G {noun}s", scaled(1e9)),
    }
}

/// About three significant digits, in at most ten columns.
pub fn number(x: f64) -> String {
    significant(x, 3)
}

pub fn significant(x: f64, digits: usize) -> String {
    let decimals = digits - 1;
    match x.abs() {
        size if size < 1e6 && size.fract() == 0.0 => format!("{x:.0}"),
        size @ 1e-3..1e6 => format!("{x:.*}", (decimals as f64 - size.log10().floor()) as usize),
        _ => format!("{x:.decimals$e}"),
    }
}

pub fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

pub fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent > 0.0 && percent < 1.0 => "<1%".into(),
        percent if percent > 99.0 && percent < 100.0 => ">99%".into(),
        percent => format!("{percent:.0}%"),
    }
}

/// A bar that fills `share` of `columns`, to an eighth of a column.
pub fn bar(share: f64, columns: usize) -> String {
    const ENDS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
    let eighths = (share.clamp(0.0, 1.0) * columns as f64 * 8.0).round() as usize;
    "█".repeat(eighths / 8) + ENDS[eighths % 8]
}

/// One column for each count. Only a count of zero is blank.
pub fn sparkline(counts: &[u64]) -> String {
    const LEVELS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let most = counts.iter().copied().max().unwrap_or(0);
    counts.iter().map(|&count| LEVELS[(share(count, most) * 8.0).ceil() as usize]).collect()
}

/// Ascending indices, as `3` or `{0..5,8}`.
pub fn indices(indices: &[usize]) -> String {
    let runs = indices.chunk_by(|&a, &b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}..{last}"),
        _ => run[0].to_string(),
    });
    let list = runs.collect::<Vec<_>>().join(",");
    if indices.len() == 1 { list } else { format!("{{{list}}}") }
}
