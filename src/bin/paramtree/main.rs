//! The `paramtree` command. It uses only the library's public API.

mod command;
mod contents;
mod terminal;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::command::{completions, convert, derive, devices, diff, inspect, plan};

/// Look at, convert and port model checkpoints
#[derive(Parser)]
#[command(version, max_term_width = 100, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
A checkpoint is a file, a shard index or a model's folder, given by its path or
as hf://org/name, s3://, gs://, az:// or https://.

Examples:
  paramtree inspect hf://distilbert/distilgpt2
  paramtree derive gpt2/ --name Gpt2 > src/gpt2.rs";

#[derive(Subcommand)]
enum Command {
    Inspect(inspect::Inspect),
    Derive(derive::Derive),
    Convert(convert::Convert),
    Diff(diff::Diff),
    Plan(plan::Plan),
    Devices(devices::Devices),
    Completions(completions::Completions),
}

/// As with `diff`, 1 is an answer and 2 is a failure to give one.
const TROUBLE: u8 = 2;

fn main() -> ExitCode {
    if log::set_logger(&terminal::Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    let passed = match Arguments::parse().command {
        Command::Inspect(inspect) => inspect.run().map(|()| true),
        Command::Derive(derive) => derive.run().map(|()| true),
        Command::Convert(convert) => convert.run().map(|()| true),
        Command::Diff(diff) => diff.run(),
        Command::Plan(plan) => plan.run().map(|()| true),
        Command::Devices(devices) => devices.run(),
        Command::Completions(completions) => completions.run(Arguments::command()).map(|()| true),
    };
    match passed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            terminal::error(&error.to_string());
            ExitCode::from(TROUBLE)
        }
    }
}
