//! Times paramtree against its peers and the machine's limit. `docs/performance.md` has the method.
//!
//! This process prepares the inputs and the page cache, and runs each sample in a fresh one.

#[cfg(not(target_os = "linux"))]
compile_error!(
    "the comparison controls the page cache and huge pages through Linux's system calls"
);

mod bucket;
mod contenders;
mod fingerprint;
mod inputs;
mod job;
mod os;
mod report;
mod rows;
mod runner;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use contenders::Contender;
use inputs::Inputs;
use report::Results;
use runner::Runner;

/// Times paramtree against its peers and the machine's limit, and prints Markdown tables.
#[derive(Parser)]
struct Options {
    /// Rows to run: names from --list, the groups `main`, `further` and `tenfold`, or `all`
    #[arg(long, value_delimiter = ',', default_value = "main")]
    rows: Vec<String>,
    /// Contenders to run [default: all that are installed]
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// Samples of each contender in each row
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Seconds on the clock after which a contender is out of its row
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// An interpreter that has torch, safetensors, numpy and any of the dedicated loaders
    #[arg(long, env = "COMPARE_PYTHON", default_value = "python3")]
    python: PathBuf,
    /// An s3://bucket/folder to put GPT-2 in, without which the S3 row is left out
    #[arg(long)]
    s3: Option<String>,
    /// Where inputs, saved files and results go; it must be on a disk
    #[arg(long, env = "COMPARE_DIR", default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/target/data"))]
    dir: PathBuf,
    /// Where to write the chart [default: chart.svg in --dir]
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Report an earlier run's results.json, and time nothing
    #[arg(long)]
    replay: Option<PathBuf>,
    /// List the rows
    #[arg(long)]
    list: bool,
    /// Take one sample of this job, given as JSON
    #[arg(long, hide = true)]
    job: Option<String>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(job) = &options.job {
        let sample = contenders::run(&serde_json::from_str(job)?)?;
        println!("{}", serde_json::to_string(&sample)?);
        return Ok(());
    }
    if options.list {
        for (group, row) in rows::all() {
            println!("{:16} {group:8} {}", row.name, row.title);
        }
        return Ok(());
    }

    fs::create_dir_all(&options.dir)?;
    let results = match &options.replay {
        Some(path) => {
            let json = fs::read(path).with_context(|| format!("reading {}", path.display()))?;
            serde_json::from_slice(&json)?
        }
        None => measure(&options)?,
    };
    print!("{}", report::tables(&results));
    if let Some(chart) = report::chart(&results) {
        let path = options.chart.unwrap_or_else(|| options.dir.join("chart.svg"));
        fs::write(&path, chart).with_context(|| format!("writing {}", path.display()))?;
        eprintln!("The chart is {}", path.display());
    }
    ensure!(!results.has_failures(), "some samples failed; their messages are above");
    Ok(())
}

fn measure(options: &Options) -> Result<Results> {
    ensure!(!cfg!(debug_assertions), "timings of a debug build mean nothing: pass --release");
    let mut rows = rows::select(&options.rows)?;
    rows.retain(|row| row.work != job::Work::LoadS3 || options.s3.is_some());
    let mut contenders = Contender::value_variants().to_vec();
    contenders.retain(|each| options.contenders.is_empty() || options.contenders.contains(each));

    let mut versions = contenders::crate_versions();
    for peer in contenders.clone().into_iter().filter(|peer| peer.is_python()) {
        match contenders::python::version(&options.python, peer) {
            Ok(version) => versions.push(version),
            Err(error) if options.contenders.is_empty() => {
                eprintln!("Leaving a peer out: {error}");
                contenders.retain(|&each| each != peer);
            }
            Err(error) => return Err(error),
        }
    }

    let runner = Runner {
        inputs: Inputs::new(&options.dir),
        output: options.dir.join("saved"),
        python: options.python.clone(),
        s3: options.s3.clone().unwrap_or_default(),
        contenders,
        rounds: options.rounds,
        timeout: options.timeout,
    };
    let mut results = Results::new(os::describe_machine()?, versions, options.rounds);
    let path = options.dir.join("results.json");
    for row in rows {
        results.rows.insert(row.name.to_owned(), runner.run(row)?);
        // After every row, so that an interrupted run can be replayed.
        fs::write(&path, serde_json::to_string(&results)?)?;
    }
    eprintln!("Every sample is in {}", path.display());
    Ok(results)
}
