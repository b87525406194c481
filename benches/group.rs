//! A group of two ranks beside bare MPI calls, and beside PyTorch on gloo, which `group.py` times.
//!
//! `cargo bench --features mpi --bench group -- model.safetensors`

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::time::Instant;

use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use paramtree::distributed::Group;
use paramtree::ndarray::IxDyn;
use paramtree::{DeviceResident, Error, Load, Param, Result, Sharding, StateDict, Tensor};

const ROUNDS: usize = 7;

/// The seconds of each round, by the name of the work.
type Times = BTreeMap<String, Vec<f64>>;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    match &arguments[..] {
        [file] => compare(file),
        [file, folder] => run_rank(file, folder),
        _ => Err(Error::other("give a safetensors file of f32 tensors")),
    }
}

fn compare(file: &str) -> Result<()> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let run = |command: &mut Command| -> Result<Times> {
        let output = command.arg(file).arg(folder.path()).stderr(Stdio::inherit()).output()?;
        serde_json::from_slice(&output.stdout).map_err(Error::other)
    };
    let mut times = run(Command::new("mpirun").args(["-n", "2"]).arg(std::env::current_exe()?))?;
    times.append(&mut run(
        Command::new("python3").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/group.py"))
    )?);
    times.values_mut().for_each(|rounds| rounds.sort_by(f64::total_cmp));

    println!(
        "| Work | paramtree | Bare MPI | PyTorch | Of bare MPI's time | Times PyTorch |\n|---|--:|--:|--:|--:|--:|"
    );
    for work in ["Average", "Broadcast", "Sharded load", "Sharded save"] {
        let median =
            |who| times.get(&format!("{work}{who}")).map(|rounds| rounds[rounds.len() / 2] * 1e3);
        let [ours, bare, torch] = ["", ", bare", ", PyTorch"].map(median);
        let ratio =
            |pair: Option<(f64, f64)>| pair.map_or(String::new(), |(a, b)| format!("{:.2}", a / b));
        let cells =
            [ours, bare, torch].map(|it| it.map_or(String::new(), |ms| format!("{ms:.0} ms")));
        println!(
            "| {work} | {} | {} | {} |",
            cells.join(" | "),
            ratio(ours.zip(bare)),
            ratio(torch.zip(ours))
        );
    }
    Ok(())
}

/// Touches memory and frees it. A virtual machine's host takes back pages that lie free, and fetching
/// them again can take longer than the work.
fn reclaim_from_host(bytes: usize) -> Result<()> {
    Tensor::<u8, IxDyn>::zeros(vec![bytes]).map(drop)
}

fn run_rank(file: &str, folder: &str) -> Result<()> {
    let universe = mpi::initialize().ok_or(Error::other("MPI has started already"))?;
    let (world, rows) = (universe.world(), Sharding::new().split("*.weight", 0));
    let group = Group::new(&world)?;
    let own = |from: &str| Load::new(from).shard(group.rank(), group.size(), &rows);
    let saved = format!("{folder}/paramtree");

    let mut model = BTreeMap::new();
    for (key, stored) in StateDict::scan(file)?.iter() {
        let mut param = Param::<f32, IxDyn>::from(Tensor::zeros(stored.shape())?);
        param.grad_or_zeros()?.view_mut()?.fill(group.rank() as f32);
        model.insert(key.to_owned(), param);
    }
    model.load(file)?;
    let len = model.values().map(|param| param.len()).sum();
    let (mut flat, mut sum) = (vec![1.0_f32; len], vec![1.0_f32; len]);
    let mut parts = StateDict::read(own(file))?;

    let mut times = Times::new();
    let mut time = |name: &str, work: &mut dyn FnMut() -> Result<()>| {
        reclaim_from_host(size_of::<f32>() * len)?;
        world.barrier();
        let start = Instant::now();
        work()?;
        world.barrier();
        times.entry(name.into()).or_default().push(start.elapsed().as_secs_f64());
        Ok::<_, Error>(())
    };
    for _ in 0..ROUNDS {
        time("Average", &mut || group.average_gradients(&mut model))?;
        time("Average, bare", &mut || {
            world.all_reduce_into(&flat[..], &mut sum[..], SystemOperation::sum());
            Ok(())
        })?;
        time("Broadcast", &mut || group.broadcast(&mut model, 0))?;
        time("Broadcast, bare", &mut || {
            world.process_at_rank(0).broadcast_into(&mut flat[..]);
            Ok(())
        })?;
        time("Sharded save", &mut || group.save(&parts, saved.as_str(), &rows))?;
        time("Sharded load", &mut || group.load(&mut parts, own(&saved)).map(drop))?;
    }
    if group.rank() == 0 {
        println!("{}", serde_json::to_string(&times).map_err(Error::other)?);
    }
    Ok(())
}
