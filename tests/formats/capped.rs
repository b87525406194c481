//! Running a test in a process of its own, which has little memory and time.

use std::process::Command;
use std::{env, thread};

/// Runs the calling test again under 2 GiB of address space and 10 s, and `test` only there.
///
/// The seconds are CPU time, so a busy machine does not fail it. Other systems than Linux do not
/// enforce the first cap, and run `test` as it is.
pub fn capped(test: impl FnOnce()) {
    const CHILD: &str = "PARAMTREE_TEST_CAPPED";
    if env::var_os(CHILD).is_some() || !cfg!(target_os = "linux") {
        return test();
    }
    let output = Command::new("sh")
        .args(["-c", r#"ulimit -v 2097152 && ulimit -t 10 && exec "$@""#, "sh"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(CHILD, "1")
        // glibc sets 64 MiB of address space aside for each thread, of which there is one a core.
        .env("MALLOC_ARENA_MAX", "2")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(printed.contains("ok. 1 passed"), "{}: {printed}", output.status);
}
