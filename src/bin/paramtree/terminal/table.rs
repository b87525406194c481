//! Columns that fit the terminal.

use std::fmt;

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use super::{DIM, PLAIN, text};

const GAP: usize = 2;

/// The first column keeps this much, however wide the others are.
const LEAST_LABEL: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Align {
    Left,
    Right,
}

/// Text that is already safe to show.
#[derive(Default)]
pub struct Cell(String, Style);

impl Cell {
    pub fn new(text: impl Into<String>, style: Style) -> Self {
        Self(text.into(), style)
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self(text, PLAIN)
    }
}

/// The lines of a tree that stand before a row's label, and before any further lines of that row.
#[derive(Clone, Default)]
pub struct Guide {
    pub first: String,
    pub rest: String,
}

struct Row {
    guide: Guide,
    label: Cell,
    cells: Vec<Cell>,
    /// Stands in place of the cells, and widens no column.
    remark: Option<Cell>,
}

/// A label that is too long for its column is not cut: the cells move to the next line.
pub struct Table {
    aligns: Vec<Align>,
    rows: Vec<Row>,
}

impl Table {
    pub fn new(label: &str, columns: &[(&str, Align)]) -> Self {
        let mut table = Self { aligns: columns.iter().map(|c| c.1).collect(), rows: Vec::new() };
        table.row(Cell::new(label, DIM), columns.iter().map(|c| Cell::new(c.0, DIM)).collect());
        table
    }

    pub fn row(&mut self, label: impl Into<Cell>, cells: Vec<Cell>) {
        self.branch(Guide::default(), label.into(), cells);
    }

    pub fn branch(&mut self, guide: Guide, label: Cell, cells: Vec<Cell>) {
        self.rows.push(Row { guide, label, cells, remark: None });
    }

    pub fn remark(&mut self, guide: Guide, label: Cell, remark: Cell) {
        self.rows.push(Row { guide, label, cells: Vec::new(), remark: Some(remark) });
    }

    fn column_widths(&self) -> Vec<usize> {
        let widest = |column: usize| {
            let cells = self.rows.iter().filter_map(|row| row.cells.get(column));
            cells.map(|cell| cell.0.width()).max().unwrap_or(0)
        };
        (0..self.aligns.len()).map(widest).collect()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (page, widths) = (super::width(), self.column_widths());
        let room = page.saturating_sub(widths.iter().map(|width| width + GAP).sum());
        let labels = self.rows.iter().map(|row| row.guide.first.width() + row.label.0.width());
        let label_width = labels.max().unwrap_or(0).min(room.max(LEAST_LABEL));

        for Row { guide, label, cells, remark } in &self.rows {
            let mut line = Line { f, column: 0 };
            line.put(0, &guide.first, DIM)?;
            let mut rest = &*label.0;
            while !rest.is_empty() {
                let part;
                (part, rest) = text::split(rest, page.saturating_sub(line.column).max(LEAST_LABEL));
                line.put(0, part, label.1)?;
                if !rest.is_empty() {
                    line.restart(guide)?;
                }
            }

            let mut start = label_width + GAP;
            let remark = remark.as_ref().map(|Cell(remark, style)| {
                Cell(text::cut(remark, page.saturating_sub(start).max(LEAST_LABEL)), *style)
            });
            let placed = (cells.iter().zip(&widths).zip(&self.aligns))
                .map(|((cell, &width), &align)| (cell, width, align))
                .chain(remark.iter().map(|remark| (remark, 0, Align::Left)));
            for (Cell(cell, style), width, align) in placed {
                let at = start + if align == Align::Right { width - cell.width() } else { 0 };
                start += width + GAP;
                if !cell.is_empty() && line.column >= at {
                    line.restart(guide)?;
                }
                line.put(at, cell, *style)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

struct Line<'a, 'f> {
    f: &'a mut fmt::Formatter<'f>,
    column: usize,
}

impl Line<'_, '_> {
    /// Writes `text` at column `at`, or as soon after it as can be.
    fn put(&mut self, at: usize, text: &str, style: Style) -> fmt::Result {
        if text.is_empty() {
            return Ok(());
        }
        let padding = at.saturating_sub(self.column);
        self.column += padding + text.width();
        write!(self.f, "{}{style}{text}{style:#}", " ".repeat(padding))
    }

    fn restart(&mut self, guide: &Guide) -> fmt::Result {
        self.column = 0;
        writeln!(self.f)?;
        self.put(0, &guide.rest, DIM)
    }
}
