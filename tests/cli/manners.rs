//! What all commands have in common.

use std::fs;

use paramtree::{DeviceResident, Save};

use crate::common::{Desk, data, transformer};
use crate::derive::hostile;

const COMMANDS: [&str; 7] =
    ["inspect", "derive", "convert", "diff", "plan", "devices", "completions"];

#[track_caller]
fn assert_fits(text: &str) {
    assert_eq!(text.lines().find(|line| line.chars().count() > 80), None);
}

#[test]
fn each_help_has_an_example_and_fits() {
    for command in COMMANDS {
        let help = Desk::new().ok(&[command, "--help"]);
        let examples = help.split_once("Examples:").unwrap().1;
        assert!(examples.contains(&format!("paramtree {command}")));
        assert_fits(&help);
    }
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(Desk::new().ok(&["completions", shell]).contains("max-shard-size"));
    }
}

#[test]
fn every_conformance_file_gets_a_report_that_fits_or_an_error_that_names_it() {
    let desk = Desk::new();
    for entry in fs::read_dir(data("")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if name.ends_with(".expected.json") {
            continue;
        }
        let path = data(&name);
        let Ok(checkpoint) = paramtree::Checkpoint::open(&path) else {
            assert!(desk.trouble(&["inspect", &path]).contains(&name));
            continue;
        };
        assert_fits(desk.ok(&["inspect", &path, "--stats"]).split_once('\n').unwrap().1);
        assert_fits(&desk.ok(&["plan", &path, "--budget", "cpu=1KiB", "--disk"]));
        if checkpoint.skipped().len() == 0 {
            assert!(desk.ok(&["diff", &path, &path]).starts_with("equal: "));
        } else {
            assert!(desk.trouble(&["diff", &path, &path]).contains("all else is equal"));
        }
        assert!(desk.ok(&["derive", &path]).contains("pub struct Model"));
    }
}

#[test]
fn nothing_in_a_file_reaches_the_terminal_raw() {
    let desk = Desk::new();
    hostile().save(Save::new(desk.path("h")).metadata("\u{1b}[2J", "\u{9b}2J")).unwrap();
    desk.save("m", &transformer());
    let runs = [
        "inspect h --stats",
        "inspect h --json",
        "derive h",
        "diff h m --all",
        "diff h m --json",
        "plan h --budget cpu=512 --disk",
        "plan h --budget cpu=512 --disk --json",
        "convert h x.safetensors --rename *2J*=type",
    ];
    for run in runs {
        let mut command = desk.command(&run.split(' ').collect::<Vec<_>>());
        // Without colour, escape sequences would be stripped whoever wrote them.
        let output = command.env("CLICOLOR_FORCE", "1").output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains("[2J"), "{run}: {text}");
        for raw in ["\u{1b}[2J", "\u{9b}", "\u{202e}", "\r", "\u{7}"] {
            assert!(!text.contains(raw), "{run} printed {raw:?}");
        }
    }
    let listed = desk.json(&["inspect", "h"]).1;
    let keys = listed["tensors"].as_array().unwrap().iter().map(|it| it["key"].as_str().unwrap());
    let original = hostile();
    assert_eq!(keys.filter(|key| original.contains_key(key)).count(), original.len());
}

#[test]
fn an_unreadable_key_is_mentioned_once_unless_it_was_left_out() {
    let desk = Desk::new();
    desk.with_unreadable("m", 0);
    for command in [&["inspect", "m"][..], &["derive", "m"], &["convert", "m", "out.pt"]] {
        for (options, mentions) in [(&[][..], 1), (&["--ignore", "*.z"], 0)] {
            let ran = desk.run(&[command, options].concat());
            assert_eq!((ran.out + &ran.err).matches("sparse").count(), mentions, "{command:?}");
        }
    }
}

#[test]
fn the_deepest_key_is_shown() {
    let (desk, mut dict) = (Desk::new(), transformer());
    dict.tie(["a"; 256].join("."), "wte.weight").unwrap();
    desk.save("m", &dict);
    assert_fits(&desk.ok(&["inspect", "m"]));
    desk.ok(&["derive", "m"]);
}

#[test]
fn a_pipe_gets_no_colour_and_no_progress_and_no_color_wins() {
    let desk = Desk::new();
    desk.sparse("m", 8 << 20);
    let ran = desk.run(&["inspect", "m", "--stats"]);
    assert_eq!((ran.out.contains('\u{1b}'), &*ran.err), (false, ""));

    let mut forced = desk.command(&["inspect", "m"]);
    assert!(forced.env("CLICOLOR_FORCE", "1").output().unwrap().stdout.contains(&0x1b));
    assert!(!forced.env("NO_COLOR", "1").output().unwrap().stdout.contains(&0x1b));
}

#[test]
fn a_closed_pipe_is_quiet_and_keeps_the_exit_status() {
    let (a, b) = (data("st-tied.safetensors"), data("pt-training.pt"));
    let runs = [(&["inspect", &a][..], 0), (&["completions", "bash"], 0), (&["diff", &a, &b], 1)];
    for (arguments, status) in runs {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = Desk::new().command(arguments).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(status), Vec::new()));
    }
}
