//! What people type: devices, dtypes, sizes, device maps, and patterns. A pattern's input is three
//! lines: the pattern, a key, and what to rename it to.
#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use paramtree::{AnyTensor, ByteSize, DType, Device, DeviceType, Load, Placement, StateDict};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match *text.splitn(3, '\n').collect::<Vec<_>>() {
        [_] => names(text),
        [pattern, key, renamed] => patterns(pattern, key, renamed),
        _ => {}
    }
    device_map(text);
});

fn names(text: &str) {
    fn prints_as_it_parses<T: FromStr<Err: Debug> + Display + Debug + PartialEq>(text: &str) {
        if let Ok(value) = text.parse::<T>() {
            assert_eq!(value.to_string().parse::<T>().unwrap(), value);
        }
    }
    prints_as_it_parses::<Device>(text);
    prints_as_it_parses::<DeviceType>(text);
    prints_as_it_parses::<DType>(text);
    if let Ok(size) = text.parse::<ByteSize>() {
        assert_eq!(size.bytes().to_string().parse::<ByteSize>().unwrap(), size);
        // Printing rounds, so the largest sizes may no longer fit.
        if let Ok(printed) = size.to_string().parse::<ByteSize>() {
            assert!(printed.bytes().abs_diff(size.bytes()) <= size.bytes() / 16, "{size}");
        }
    }
}

fn device_map(text: &str) {
    let plain = serde_json::from_str::<Placement>(text).ok();
    for placement in Placement::from_json(text).into_iter().chain(plain) {
        assert!(placement.iter().all(|(prefix, at)| placement.locate(prefix) == Some(at)));
        assert!(placement.to_string().contains("location"));
        // `@cupy:N` comes back as `cuda:N`, so it is the text that stays the same.
        let json = serde_json::to_string(&placement).unwrap();
        assert_eq!(serde_json::to_string(&Placement::from_json(&json).unwrap()).unwrap(), json);
        let binary = postcard::to_stdvec(&placement).unwrap();
        assert_eq!(postcard::from_bytes::<Placement>(&binary).unwrap(), placement);
    }
}

fn patterns(pattern: &str, key: &str, renamed: &str) {
    let state = StateDict::from_iter([(key, AnyTensor::lazy(DType::F32, &[2, 2]))]);
    let load = || Load::new(state.clone());
    let matched = StateDict::scan(load().only(pattern)).is_ok();
    if !pattern.contains('{') {
        assert_eq!(matched, matches(pattern, key));
    }
    assert_eq!(StateDict::scan(load().ignore(pattern)).is_err(), matched);
    _ = StateDict::scan(load().rename(pattern, renamed));
    _ = StateDict::scan(load().source(renamed, pattern));
    _ = StateDict::scan(load().select(pattern).add_prefix(renamed));
}

/// The textbook's table, for patterns with no sets of indices.
fn matches(pattern: &str, key: &str) -> bool {
    let mut reached = vec![false; key.len() + 1];
    reached[0] = true;
    for wanted in pattern.bytes() {
        if wanted == b'*' {
            (1..reached.len()).for_each(|at| reached[at] |= reached[at - 1]);
        } else {
            for (at, byte) in key.bytes().enumerate().rev() {
                reached[at + 1] = reached[at] && byte == wanted;
            }
            reached[0] = false;
        }
    }
    reached[key.len()]
}
