//! Runs a test on a CUDA driver: the stand-in, unless `PARAMTREE_TEST_DRIVER` gives the path of
//! another `libcuda.so`, or says `system`.
//!
//! cudarc keeps the first driver that it finds. So in a test binary that includes this file,
//! whatever may ask for a GPU (`"auto"` too) belongs inside [`test`] or [`Setup::run`].

// Each test binary uses its own part of this.
#![allow(dead_code, unsafe_code)]

use std::ffi::{CString, OsString, c_char, c_long};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, thread};

use cudarc::driver::{CudaContext, sys};
use libloading::Library;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const DRIVER: &str = "PARAMTREE_TEST_DRIVER";
const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
/// In a child process: which of the test's setups it is there to run.
const CHILD: &str = "PARAMTREE_TEST_CHILD";
const CHILD_DONE: &str = "the child process ran its part";

/// Runs `body` with one GPU or more, and no other GPU test beside it. On a stand-in, a violation
/// or leaked device memory fails the test.
pub fn test(body: impl FnOnce(&Gpu) -> Outcome) {
    Setup::new().run(body);
}

/// Runs `body` in a child process that has no driver. It is skipped where one is installed.
pub fn without_driver(body: impl FnOnce() -> Outcome) {
    in_child("no driver", &[], || {
        // SAFETY: opening the system's driver runs only its initialisers.
        if unsafe { sys::is_culib_present() } {
            return skip("a machine with no CUDA driver");
        }
        body().unwrap();
    });
}

/// Runs `body` in a child process that can find the driver, but has not opened it.
pub fn with_unopened_driver(body: impl FnOnce() -> Outcome) {
    #[cfg(target_os = "linux")]
    {
        let folder = tempfile::tempdir().unwrap();
        let mut search = vec![folder.path().to_owned()];
        search.extend(env::var_os("LD_LIBRARY_PATH").iter().flat_map(env::split_paths));
        if let Some(path) = driver_path() {
            std::os::unix::fs::symlink(path, folder.path().join("libcuda.so")).unwrap();
        }
        let vars = [("LD_LIBRARY_PATH", env::join_paths(search).unwrap())];
        in_child("unopened driver", &vars, || body().unwrap());
    }
    #[cfg(not(target_os = "linux"))]
    {
        drop(body);
        skip("Linux");
    }
}

/// What a test needs. With a driver that cannot give it, the test says that it was skipped.
///
/// One test may run several setups.
#[derive(Clone, Debug)]
pub struct Setup {
    gpus: usize,
    strict: bool,
    own_stand_in: bool,
    kernels: bool,
    alone: bool,
    vars: Vec<(&'static str, OsString)>,
}

impl Setup {
    pub fn new() -> Self {
        Self {
            gpus: 1,
            strict: false,
            own_stand_in: false,
            kernels: false,
            alone: false,
            vars: Vec::new(),
        }
    }

    /// At least this many GPUs. With 0, the driver is not started before the test.
    pub fn gpus(self, gpus: usize) -> Self {
        Self { gpus, ..self }
    }

    /// Counters and faults, which only a stand-in has.
    pub fn strict(self) -> Self {
        Self { strict: true, ..self }
    }

    /// What only the stand-in in `tests/stand-in` has: UUIDs as names, or `peer_copies`, say.
    pub fn own_stand_in(self) -> Self {
        Self { own_stand_in: true, ..self.strict() }
    }

    /// Kernels and graphs, which a real GPU and the stand-in in `tests/stand-in` have.
    pub fn kernels(self) -> Self {
        Self { kernels: true, ..self }
    }

    /// A process of its own, for peaks and for whatever the library does only once.
    pub fn alone(self) -> Self {
        Self { alone: true, ..self }
    }

    /// A process of its own, with this variable set.
    pub fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.strict |= name.starts_with("STRICT_CUDA_");
        self.vars.push((name, value.into()));
        self.alone()
    }

    pub fn no_pools(self) -> Self {
        self.env("STRICT_CUDA_NO_POOLS", "1")
    }

    pub fn no_peer(self) -> Self {
        self.gpus(2).env("STRICT_CUDA_NO_PEER", "1")
    }

    pub fn corrupt_peer(self) -> Self {
        self.gpus(2).own_stand_in().env("STRICT_CUDA_CORRUPT_PEER", "1")
    }

    /// A link that carries nothing, between pools that hand out old bytes. Ours always do.
    pub fn dead_peer(self) -> Self {
        self.gpus(2).env("STRICT_CUDA_DEAD_PEER", "1").env("STRICT_CUDA_STALE", "1")
    }

    /// A driver, but no card.
    pub fn no_devices(self) -> Self {
        self.gpus(0).env(VISIBLE, "")
    }

    pub fn run(&self, body: impl FnOnce(&Gpu) -> Outcome) {
        if !cfg!(target_os = "linux") && driver_path().is_some() {
            return skip("Linux");
        }
        // A variable meant for this machine's real GPUs would hide the stand-in's.
        let hidden = driver_path().is_some() && env::var_os(VISIBLE).is_some();
        if self.alone || hidden || env::var_os(CHILD).is_some() {
            in_child(&format!("{self:?}"), &self.vars, || self.run_here(body));
        } else {
            self.run_here(body);
        }
    }

    fn run_here(&self, body: impl FnOnce(&Gpu) -> Outcome) {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let gpu = Gpu::open();
        if self.strict && !gpu.is_strict() {
            return skip("a stand-in driver, for its counters, faults or switches");
        }
        if self.own_stand_in && gpu.try_counter("peer_copies").is_none() {
            return skip("the stand-in in tests/stand-in");
        }
        if self.kernels && !gpu.has_kernels() {
            return skip("a driver that launches kernels");
        }
        assert!(self.gpus == 0 || gpu.count() > 0, "the driver has no GPU");
        if self.gpus > 0 && gpu.count() < self.gpus {
            return skip(&format!("{} GPUs", self.gpus));
        }
        if !gpu.is_strict() {
            return body(gpu).unwrap();
        }

        // A test that panicked may have left a fault armed.
        Fault::ALL.into_iter().for_each(|fault| gpu.fail_nth(fault, 0));
        let before = (gpu.unexpected_violations(), gpu.counter("live_device_bytes"));
        body(gpu).unwrap();
        // Some violations show only when the work runs.
        gpu.finish_all();
        assert_eq!(gpu.unexpected_violations(), before.0, "the driver reported violations");
        assert_eq!(gpu.counter("live_device_bytes"), before.1, "device memory leaked");
    }
}

/// A call that a stand-in can make fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Alloc,
    HostAlloc,
    Copy,
}

impl Fault {
    pub const ALL: [Self; 3] = [Self::Alloc, Self::HostAlloc, Self::Copy];
}

/// What the driver was asked to do in some stretch of time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub allocs: u64,
    pub uploads: u64,
    pub downloads: u64,
    /// Within one GPU, or between two.
    pub device_copies: u64,
    pub uploaded_bytes: u64,
    pub downloaded_bytes: u64,
    pub pageable_bytes: u64,
    pub waits: u64,
    pub calls: u64,
}

impl Counts {
    pub fn copies(&self) -> u64 {
        self.uploads + self.downloads + self.device_copies
    }
}

/// The open driver.
pub struct Gpu {
    controls: Option<Controls>,
    expected_violations: Mutex<u64>,
}

struct Controls {
    counter: unsafe extern "C" fn(*const c_char) -> c_long,
    fail_nth: unsafe extern "C" fn(*const c_char, c_long),
    _library: Library,
}

impl Gpu {
    /// Opens the driver with no checks around its use. Tests use [`test`].
    pub fn open() -> &'static Self {
        Self::open_at(driver_path())
    }

    /// As `open`, but the default is the system's driver where there is one.
    pub fn open_real_if_any() -> &'static Self {
        // SAFETY: opening the system's driver runs only its initialisers.
        let real = env::var_os(DRIVER).is_none() && unsafe { sys::is_culib_present() };
        Self::open_at(driver_path().filter(|_| !real))
    }

    fn open_at(path: Option<PathBuf>) -> &'static Self {
        static GPU: OnceLock<Gpu> = OnceLock::new();
        GPU.get_or_init(|| {
            // SAFETY: the library is a CUDA driver, and a stand-in's controls have these types.
            let controls = unsafe {
                let library = match path {
                    Some(path) => Some(Library::new(&path).unwrap_or_else(|error| {
                        panic!("cannot open the driver {}: {error:?}", path.display())
                    })),
                    None => Library::new("libcuda.so").ok(),
                };
                assert!(sys::is_culib_present(), "this machine has no CUDA driver");
                library.and_then(|library| Controls::find(library))
            };
            Self { controls, expected_violations: Mutex::new(0) }
        })
    }

    pub fn count(&self) -> usize {
        CudaContext::device_count().map_or(0, |count| count as usize)
    }

    /// Whether this is a stand-in. The methods below work only if it is.
    pub fn is_strict(&self) -> bool {
        self.controls.is_some()
    }

    pub fn has_kernels(&self) -> bool {
        !self.is_strict() || self.try_counter("clock_ms").is_some()
    }

    /// One of the counters in `tests/stand-in/src/ledger.rs`.
    pub fn counter(&self, name: &str) -> u64 {
        self.try_counter(name).unwrap_or_else(|| panic!("the driver has no counter `{name}`"))
    }

    fn try_counter(&self, name: &str) -> Option<u64> {
        let name = CString::new(name).unwrap();
        // SAFETY: it takes a C string.
        unsafe { (self.controls().counter)(name.as_ptr()) }.try_into().ok()
    }

    /// Counts what `work` asks of the driver.
    pub fn counting<T>(&self, work: impl FnOnce() -> T) -> (T, Counts) {
        let since = |then: Counts| Counts {
            allocs: self.counter("allocs") - then.allocs,
            uploads: self.counter("h2d_copies") - then.uploads,
            downloads: self.counter("d2h_copies") - then.downloads,
            device_copies: self.counter("d2d_copies") - then.device_copies,
            uploaded_bytes: self.counter("h2d_bytes") - then.uploaded_bytes,
            downloaded_bytes: self.counter("d2h_bytes") - then.downloaded_bytes,
            pageable_bytes: self.counter("pageable_bytes") - then.pageable_bytes,
            waits: self.counter("syncs") - then.waits,
            calls: self.counter("calls") - then.calls,
        };
        let before = since(Counts::default());
        (work(), since(before))
    }

    /// Runs `work` with the `nth` such call failing, counted from 1. Says whether it got that far.
    pub fn failing<T>(&self, fault: Fault, nth: u32, work: impl FnOnce() -> T) -> (T, bool) {
        let fired = self.counter("faults_fired");
        self.fail_nth(fault, nth);
        let result = work();
        self.fail_nth(fault, 0);
        (result, self.counter("faults_fired") > fired)
    }

    fn fail_nth(&self, fault: Fault, nth: u32) {
        let kind = match fault {
            Fault::Alloc => c"alloc",
            Fault::HostAlloc => c"host_alloc",
            Fault::Copy => c"copy",
        };
        // SAFETY: it takes a C string and a number.
        unsafe { (self.controls().fail_nth)(kind.as_ptr(), nth as c_long) }
    }

    /// Whether `work` causes a violation. Those that it causes do not fail the test.
    pub fn violates(&self, work: impl FnOnce() -> Outcome) -> Outcome<bool> {
        let before = self.counter("violations");
        work()?;
        let caused = self.counter("violations") - before;
        *self.expected_violations.lock().unwrap() += caused;
        Ok(caused > 0)
    }

    fn unexpected_violations(&self) -> u64 {
        self.counter("violations") - *self.expected_violations.lock().unwrap()
    }

    fn finish_all(&self) {
        for ordinal in 0..self.count() {
            format!("cuda:{ordinal}")
                .parse::<paramtree::Device>()
                .unwrap()
                .release_memory()
                .unwrap();
            CudaContext::new(ordinal).and_then(|context| context.synchronize()).unwrap();
        }
    }

    fn controls(&self) -> &Controls {
        self.controls.as_ref().expect("this test needs `Setup::strict`")
    }
}

impl Controls {
    /// # Safety
    /// If the library has functions of these names, they have these types.
    unsafe fn find(library: Library) -> Option<Self> {
        // SAFETY: the caller promises the types, and the library stays open beside the pointers.
        unsafe {
            let counter = *library.get(b"strict_counter").ok()?;
            let fail_nth = *library.get(b"strict_fail_nth").ok()?;
            Some(Self { counter, fail_nth, _library: library })
        }
    }
}

/// The library to open, or `None` for the system's.
pub fn driver_path() -> Option<PathBuf> {
    match env::var_os(DRIVER).filter(|choice| !choice.is_empty()) {
        Some(choice) if choice == "system" => None,
        Some(path) => Some(std::path::absolute(path).unwrap()),
        None => Some(env::current_exe().unwrap().with_file_name("libstand_in.so")),
    }
}

/// Starts this test again in a child process, in which only the part with this label runs.
fn in_child(label: &str, vars: &[(&'static str, OsString)], part: impl FnOnce()) {
    if let Some(wanted) = env::var_os(CHILD) {
        if wanted == label {
            part();
            println!("{CHILD_DONE}");
        }
        return;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args([&test_name(), "--exact", "--include-ignored", "--nocapture"]).env(CHILD, label);
    if driver_path().is_some() {
        child.env_remove(VISIBLE);
    }
    let output = child.envs(vars.iter().cloned()).output().unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let passed = output.status.success() && stdout.contains(CHILD_DONE);
    assert!(passed, "with {label}: {}\n{stdout}{stderr}", output.status);
    print!("{stdout}");
    stderr.lines().filter(|line| line.starts_with("skipped ")).for_each(announce);
}

fn test_name() -> String {
    thread::current().name().expect("a test's own thread has its name").to_owned()
}

pub fn skip(needs: &str) {
    announce(&format!("skipped {}: it needs {needs}", test_name()));
}

/// Unlike `eprintln!`, this shows when the test passes.
fn announce(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}
