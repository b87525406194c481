use crate::common::Desk;
use crate::gpu;

#[test]
fn with_no_driver_it_says_why_there_is_no_gpu() {
    gpu::without_driver(|| {
        let report = Desk::new().json(&["devices", "--check"]).1;
        assert_eq!(report["devices"][0]["device"], "cpu");
        assert_eq!(report["devices"][0]["check"]["result"], "verified");
        assert!(report["no_cuda"].as_str().unwrap().contains("driver"));
        assert!(Desk::new().ok(&["devices"]).contains("No CUDA GPU: "));
        assert!(Desk::new().trouble(&["devices", "cuda:0"]).contains("cuda:0 is not available"));
        Ok(())
    });
}

#[test]
fn each_speed_stands_beside_the_name_of_what_was_timed() {
    gpu::with_unopened_driver(|| {
        let listed = Desk::new().json(&["devices"]).1;
        assert!(listed["no_cuda"].is_null());
        let name = listed["devices"][1]["name"].as_str().unwrap();
        let report = Desk::new().ok(&["devices", "cuda:0", "--check"]);
        let timed: Vec<_> = report.lines().filter(|line| line.contains("B/s")).collect();
        assert!(matches!(timed[..], [line] if line.contains(name) && line.ends_with("verified")));
        Ok(())
    });
}

#[test]
fn a_device_that_fails_its_check_is_named_and_sets_the_status() {
    gpu::with_unopened_driver(|| {
        if !gpu::Gpu::open().is_strict() {
            return Ok(()); // only a stand-in can be made too small
        }
        let desk = Desk::new();
        let mut command = desk.command(&["devices", "cuda:0", "cpu", "--check"]);
        let output = command.env("STRICT_CUDA_BYTES", "1000000").output()?;
        let report = String::from_utf8(output.stdout)?;
        assert_eq!(output.status.code(), Some(1), "{report}");
        for part in ["FAILED", "cuda:0 failed: ", "verified"] {
            assert!(report.contains(part), "{report}");
        }
        Ok(())
    });
}
