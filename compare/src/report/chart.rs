//! The README's chart: a panel of bars for each of a few rows, each panel on its own scale.

use super::{Results, RowResults, duration};
use crate::contenders::Contender;
use crate::rows;

const PANELS: [&str; 6] = ["load", "load-small", "load-bf16", "transposed", "move", "save"];
const COLUMNS: usize = 2;
const MARGIN: usize = 16;
const LINE: usize = 19;
const LABEL_WIDTH: usize = 140;
const LONGEST_BAR: usize = 200;
const PANEL_WIDTH: usize = LABEL_WIDTH + LONGEST_BAR + 80;
const PANEL_HEIGHT: usize = 11 * LINE;

/// `None` if the run had none of the chart's rows.
pub fn chart(results: &Results) -> Option<String> {
    let panels = PANELS.iter().filter_map(|&name| {
        Some(panel(rows::all().find(|(_, row)| row.name == name)?.1.title, results.rows.get(name)?))
    });
    let panels: Vec<_> = panels.collect();
    if panels.is_empty() {
        return None;
    }

    let width = COLUMNS * PANEL_WIDTH + 2 * MARGIN;
    let height = panels.len().div_ceil(COLUMNS) * PANEL_HEIGHT + 2 * MARGIN;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">
<title>Median times of paramtree, its peers and the machine's limit</title>
<rect width="{width}" height="{height}" rx="6" fill="white"/>
"##
    );
    for (index, panel) in panels.iter().enumerate() {
        let (x, y) = (index % COLUMNS * PANEL_WIDTH, index / COLUMNS * PANEL_HEIGHT);
        svg +=
            &format!("<g transform=\"translate({} {})\">\n{panel}</g>\n", x + MARGIN, y + MARGIN);
    }
    let machine = results.machine.replace('&', "&amp;").replace('<', "&lt;");
    svg += &format!(
        "<text x=\"{MARGIN}\" y=\"{}\" fill=\"#59636e\">Median times; shorter is better. {machine}.</text>\n",
        height - MARGIN,
    );
    Some(svg + "</svg>\n")
}

fn panel(title: &str, row: &RowResults) -> String {
    let times = row.outcomes.values().filter_map(|outcome| Some(outcome.summary()?.seconds));
    let slowest = times.fold(0.0, f64::max);

    let mut svg = format!("<text y=\"12\" font-size=\"14\" font-weight=\"bold\">{title}</text>\n");
    for (index, (contender, outcome)) in row.outcomes.iter().enumerate() {
        let top = (index + 1) * LINE + 3;
        let length = outcome.summary().map_or(0.0, |of| of.seconds / slowest * LONGEST_BAR as f64);
        let (colour, weight) = match contender {
            Contender::Paramtree => ("#d9480f", "bold"),
            Contender::Limit => ("#d0d7de", "normal"),
            _ => ("#6e8098", "normal"),
        };
        svg += &format!(
            r#"<text x="{label_end}" y="{baseline}" text-anchor="end" font-weight="{weight}">{label}</text>
<rect x="{LABEL_WIDTH}" y="{top}" width="{length:.1}" height="14" fill="{colour}"/>
<text x="{time_start:.1}" y="{baseline}" font-weight="{weight}">{time}</text>
"#,
            label = contender.label(),
            label_end = LABEL_WIDTH - 6,
            baseline = top + 11,
            time = outcome.describe(|of| duration(of.seconds)),
            time_start = LABEL_WIDTH as f64 + length + 5.0,
        );
    }
    svg
}
