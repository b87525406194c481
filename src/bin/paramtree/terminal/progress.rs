//! A progress bar on standard error, if that is a terminal.

use std::time::Duration;

use indicatif::{ProgressDrawTarget, ProgressFinish, ProgressStyle};

/// Work that takes less than this never shows a bar.
const PAUSE: Duration = Duration::from_millis(100);

const TEMPLATE: &str = "{msg} ▕{bar:24}▏ {bytes} of {total_bytes}, {bytes_per_sec}";

/// It takes its line back when it is dropped.
pub struct ProgressBar {
    bar: indicatif::ProgressBar,
    /// Where the bar goes after the pause.
    terminal: Option<ProgressDrawTarget>,
}

impl ProgressBar {
    pub fn new(verb: &'static str, total: u64) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        let bar =
            indicatif::ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden())
                .with_style(style)
                .with_message(verb)
                .with_finish(ProgressFinish::AndClear);
        Self { bar, terminal: Some(ProgressDrawTarget::stderr()) }
    }

    pub fn advance(&mut self, bytes: usize) {
        if let Some(terminal) = self.terminal.take_if(|_| self.bar.elapsed() >= PAUSE) {
            self.bar.set_draw_target(terminal);
        }
        self.bar.inc(bytes as u64);
    }

    pub fn set(&mut self, done: u64, total: u64) {
        self.bar.set_length(total);
        self.advance(done.saturating_sub(self.bar.position()) as usize);
    }
}
