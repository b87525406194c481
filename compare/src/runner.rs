//! Runs one row: shuffled rounds, with a fresh process for each sample.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::bucket::Object;
use crate::contenders::{Contender, candle, python};
use crate::fingerprint::Fingerprint;
use crate::inputs::{self, Inputs};
use crate::job::{Job, Sample, Work};
use crate::os;
use crate::report::{Outcome, RowResults};
use crate::rows::{Condition, Row};

pub struct Runner {
    pub inputs: Inputs,
    /// A folder that exists only while a save is sampled.
    pub output: PathBuf,
    pub python: PathBuf,
    /// A folder in a bucket.
    pub s3: String,
    pub contenders: Vec<Contender>,
    pub rounds: u32,
    pub timeout: u32,
}

impl Runner {
    pub fn run(&self, row: &Row) -> Result<RowResults> {
        eprintln!("{}", row.title);
        let source = self.inputs.source(row.input, row.work)?;
        let expected = match row.work {
            Work::LoadGguf => candle::fingerprint(&candle::load_gguf(&source)?),
            work => Fingerprint::of_file(&self.inputs.safetensors(row.input)?, work)?,
        };
        let url = format!("{}/model.safetensors", self.s3.trim_end_matches('/'));
        if row.work == Work::LoadS3 {
            Object::new(&url)?.upload(&source)?;
        }
        let shapes = inputs::shapes(&self.inputs.safetensors(row.input)?)?;
        let elements = shapes.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
        // A file just written is cached in other sizes of page than one read from the disk.
        os::evict(&source)?;

        let file_bytes = self.inputs.safetensors(row.input)?.metadata()?.len();
        let reclaim = match row.work {
            Work::Walk | Work::Stay | Work::Map | Work::InPlace => 0,
            // The page cache does not get the very pages that were freed last, so it needs more.
            work if work.saves() => file_bytes as usize + (file_bytes as usize * 3).min(2 << 30),
            // A quarter more than the result, and twice that where the page cache fills too.
            _ if row.condition == Condition::ColdCache => file_bytes as usize / 2 * 5,
            _ => file_bytes as usize / 4 * 5,
        };

        let mut order = self.contenders.clone();
        order.retain(|contender| contender.does(row));
        let mut outcomes = BTreeMap::new();
        for _ in 0..self.rounds {
            fastrand::shuffle(&mut order);
            for &contender in &order {
                let outcome = outcomes.entry(contender).or_insert(Outcome::Samples(Vec::new()));
                let Outcome::Samples(samples) = outcome else { continue };
                let job = Job {
                    contender,
                    work: row.work,
                    input: row.input,
                    source: source.clone(),
                    url: url.clone(),
                    output: self.output.join("model.safetensors"),
                    cold: row.condition == Condition::ColdCache,
                    reclaim,
                    expected,
                    elements,
                    timeout: self.timeout,
                };
                match self.sample(&job, row.condition) {
                    Ok(Some(sample)) => samples.push(sample),
                    Ok(None) => *outcome = Outcome::TimedOut(self.timeout),
                    Err(error) => {
                        eprintln!("{} failed: {error:#}", contender.label());
                        *outcome = Outcome::Failed;
                    }
                }
            }
        }
        Ok(RowResults { outcomes })
    }

    /// `None` if the sample timed out.
    fn sample(&self, job: &Job, condition: Condition) -> Result<Option<Sample>> {
        if job.cold { os::evict(&job.source) } else { os::warm(&job.source) }?;
        if !job.work.saves() {
            return self.spawn(job, condition);
        }

        fs::create_dir_all(&self.output)?;
        os::settle(&self.output)?; // No save pays for the one before it.
        let sample = self.spawn(job, condition).and_then(|sample| {
            if sample.is_some() {
                let saved = Fingerprint::of_file(&job.output, job.work)?;
                ensure!(saved == job.expected, "the saved file differs from the input");
            }
            Ok(sample)
        });
        fs::remove_dir_all(&self.output)?;
        sample
    }

    fn spawn(&self, job: &Job, condition: Condition) -> Result<Option<Sample>> {
        let mut command = match job.contender {
            peer if peer.is_python() => python::command(&self.python),
            _ => Command::new(std::env::current_exe()?),
        };
        command.arg("--job").arg(serde_json::to_string(job)?).stderr(Stdio::inherit());
        if condition == Condition::NoHugePages {
            os::deny_huge_pages(&mut command);
        }
        let output = command.output()?;
        if output.status.signal() == Some(libc::SIGALRM) {
            return Ok(None);
        }
        ensure!(output.status.success(), "{}", output.status);
        Ok(Some(serde_json::from_slice(&output.stdout)?))
    }
}
