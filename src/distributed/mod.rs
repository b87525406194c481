//! Many processes that hold one model, on the system's MPI (feature `mpi`).
//!
//! ```
//! use paramtree::distributed::Group;
//! use paramtree::{DeviceResident, Param, Sharding, ndarray::array};
//!
//! # let folder = tempfile::tempdir()?;
//! let group = Group::world()?; // of one, unless `mpirun` or `srun` started it
//! let mut model = vec![Param::from(array![1.0_f32, 2.0])];
//! group.broadcast(&mut model, 0)?;
//! model[0].set_grad(array![0.5, group.rank() as f32])?;
//! group.average_gradients(&mut model)?;
//! group.save(&model, &folder, &Sharding::new())?;
//! # Ok::<(), paramtree::Error>(())
//! ```

mod agree;
mod average;
mod broadcast;
mod exchange;
mod lend;
mod load;
mod runtime;
mod save;
mod spread;

use std::cell::{Cell, RefCell};
use std::fmt;

use mpi::topology::{Communicator, SimpleCommunicator};

use self::exchange::Links;
use self::runtime::Membership;
use crate::error::Result;
use crate::load::{Load, LoadReport, Sharding};
use crate::save::Save;
use crate::tree::DeviceResident;

/// The processes of a job, each of which is a rank.
///
/// Every rank makes the same calls in the same order, and drops the group in the end. Each call first
/// checks that the ranks' trees match. A mismatch, or an error on one rank, is an error on all that
/// names the rank. So is a call after another rank has dropped the group, as `?` in its `main` does.
/// A panic aborts the job.
pub struct Group {
    comm: SimpleCommunicator,
    /// A rank that has dropped the group, after which no call can succeed.
    departed: Cell<Option<usize>>,
    links: RefCell<Links>,
    /// It comes last, since MPI may end with it.
    _membership: Membership,
}

impl Group {
    /// All processes of the job. With no launcher, that is this one alone.
    ///
    /// It starts MPI unless the program has, and then ends it at the program's exit.
    pub fn world() -> Result<Self> {
        runtime::join(|| SimpleCommunicator::world().duplicate()).map(Self::of)
    }

    /// The processes of a communicator. It uses a duplicate, so its messages never meet yours.
    pub fn new(communicator: &impl Communicator) -> Result<Self> {
        runtime::join(|| communicator.duplicate()).map(Self::of)
    }

    fn of((comm, _membership): (SimpleCommunicator, Membership)) -> Self {
        Self { comm, departed: Cell::new(None), links: RefCell::default(), _membership }
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.comm.rank() as usize
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.comm.size() as usize
    }

    /// Gives every rank all that a save of `root`'s tree would store, in the memory that its leaves
    /// have. Lazy leaves are filled.
    pub fn broadcast(&self, tree: &mut impl DeviceResident, root: usize) -> Result<()> {
        broadcast::broadcast(self, tree, root)
    }

    /// Replaces each trainable parameter's gradient with the mean over all ranks, in place.
    ///
    /// 16-bit floats are summed in `f32`, and every rank ends with the same bits. A gradient that
    /// only some ranks have counts as zeros on the others.
    pub fn average_gradients(&self, tree: &mut impl DeviceResident) -> Result<()> {
        average::average(self, tree)
    }

    /// Loads on every rank, and reads each byte on only one. A failure changes no rank's tree.
    ///
    /// With [`Load::shard`], each rank reads its own parts, and only the rest is shared out.
    pub fn load(
        &self,
        tree: &mut impl DeviceResident,
        from: impl Into<Load>,
    ) -> Result<LoadReport> {
        load::load(self, tree, &from.into())
    }

    /// Whether a group has [saved](Self::save) to this folder or URL. All ranks get one answer.
    pub fn is_saved(&self, folder: impl AsRef<std::path::Path>) -> Result<bool> {
        save::is_saved(self, folder.as_ref())
    }

    /// Saves to a folder that all ranks see, or to a bucket. Each writes its own parts of what
    /// `sharding` splits, which are joined in the order of the ranks, and a share of the rest.
    ///
    /// There is one commit, after all have written. What is not split has to be the same on every rank.
    pub fn save(
        &self,
        tree: &impl DeviceResident,
        to: impl Into<Save>,
        sharding: &Sharding,
    ) -> Result<()> {
        let to = to.into();
        to.observer.watch(|| save::save(self, tree, &to, sharding)).map_err(|error| to.blame(error))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // The others may be anywhere in a call, where nothing that this rank could send would fit.
        if std::thread::panicking() && self.size() > 1 {
            self.comm.abort(101);
        }
        self.leave();
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank(), self.size())
    }
}
