//! Everything that reaches the terminal.

pub mod interrupt;
pub mod progress;
pub mod table;
pub mod text;

use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use paramtree::{Error, Result};
use serde::Serialize;
use terminal_size::{Height, Width, terminal_size_of};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const ACCENT: Style = AnsiColor::Cyan.on_default();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const NOTE: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

/// The columns that a report may take: the terminal's, or 80 in a pipe.
pub fn width() -> usize {
    columns(terminal_size_of(io::stdout()))
}

fn columns(size: Option<(Width, Height)>) -> usize {
    size.map_or(80, |(Width(columns), _)| columns.into())
}

/// Writes to standard output, without colour where that is unwanted. A reader that has seen
/// enough and closed the pipe is no error.
pub fn print(report: &str) -> Result<()> {
    let mut out = anstream::stdout().lock();
    match out.write_all(report.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::other(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn print_json(report: &impl Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(report).map_err(Error::other)?;
    print(&(text::escape_json(&json) + "\n"))
}

pub fn error(message: &str) {
    complain(BAD, "error:", message);
}

pub fn warn(message: &str) {
    complain(NOTE, "warning:", message);
}

fn complain(style: Style, label: &str, message: &str) {
    // A log or a script is better served by unbroken lines.
    let stderr = io::stderr();
    let width = if stderr.is_terminal() { columns(terminal_size_of(stderr)) } else { usize::MAX };
    let message = format!("{label} {message}");
    let lines = message.lines().map(|line| text::wrap(&text::escape(line), width, 2));
    let message: String = lines.collect();
    // There is nowhere left to report a failure to.
    let _ = write!(anstream::stderr(), "{style}{label}{style:#}{}", &message[label.len()..]);
}

/// Shows the library's warnings.
pub struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.level() <= log::Level::Warn && metadata.target().starts_with("paramtree")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            warn(&record.args().to_string());
        }
    }

    fn flush(&self) {}
}
