//! The Markdown tables: ratios, every time, and peak memory.

use clap::ValueEnum;

use super::{Results, RowResults, Summary, duration, three_digits};
use crate::contenders::Contender;
use crate::rows;

pub fn tables(results: &Results) -> String {
    let time = |of: Summary| format!("{} ±{:.0}%", duration(of.seconds), of.spread * 100.0);
    let peak = |of: Summary| three_digits(of.peak as f64 / 1e6);
    let mut contenders = Contender::value_variants().to_vec();
    contenders.retain(|each| results.rows.values().any(|row| row.outcomes.contains_key(each)));
    let labels: Vec<_> = contenders.iter().map(|each| each.label()).collect();
    let of_each = |row: &RowResults, show: &dyn Fn(Summary) -> String| {
        let cell = |each| row.outcomes.get(each).map(|outcome| outcome.describe(show));
        contenders.iter().map(cell).collect()
    };

    let Results { machine, versions, rounds, .. } = results;
    let summary = ["paramtree", "Fastest peer", "Times as fast", "Of the limit's time"];
    [
        format!("{machine}. Peers: {}. Rounds: {rounds}.\n", versions.join(", ")),
        table(results, "Ratios", &summary, ratios),
        table(results, "Times", &labels, |row| of_each(row, &time)),
        table(results, "Peak memory, MB", &labels, |row| of_each(row, &peak)),
    ]
    .concat()
}

fn ratios(row: &RowResults) -> Vec<Option<String>> {
    let (ours, peer) = (row.summary(Contender::Paramtree), row.fastest_peer());
    let ratio = |(a, b): (Summary, Summary)| three_digits(a.seconds / b.seconds);
    vec![
        ours.map(|ours| duration(ours.seconds)),
        peer.map(|(peer, _)| peer.label().into()),
        peer.map(|(_, peer)| peer).zip(ours).map(ratio),
        ours.zip(row.summary(Contender::Limit)).map(ratio),
    ]
}

fn table(
    results: &Results,
    heading: &str,
    columns: &[&str],
    cells: impl Fn(&RowResults) -> Vec<Option<String>>,
) -> String {
    let (names, rule) = (columns.join(" | "), "--:|".repeat(columns.len()));
    let mut text = format!("\n### {heading}\n\n| Work | {names} |\n|---|{rule}\n");
    for (_, row) in rows::all() {
        if let Some(measured) = results.rows.get(row.name) {
            let cells: Vec<_> =
                cells(measured).into_iter().map(Option::unwrap_or_default).collect();
            text += &format!("| {} | {} |\n", row.title, cells.join(" | "));
        }
    }
    text
}
