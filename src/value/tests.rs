use std::collections::BTreeMap;
use std::fmt::Debug;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Plain;
use crate::{ErrorKind, Result, limits};

fn read<T: DeserializeOwned>(text: &str) -> Result<T> {
    Ok(T::deserialize(&Plain::from_text(text)?)?)
}

fn through_text<T: Serialize + DeserializeOwned>(value: &T) -> T {
    read(&Plain::from_serialize(value).unwrap().to_text()).unwrap()
}

fn survives<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    let plain = Plain::from_serialize(&value).unwrap();
    assert_eq!(T::deserialize(&plain).unwrap(), value);
    assert_eq!(Plain::from_serialize(&plain).unwrap(), plain);
    assert_eq!(through_text(&value), value);
}

#[test]
fn floats_keep_every_bit() {
    // 0x15ae43fd is the f32 whose shortest digits round to its neighbour by way of f64.
    for bits in [0, 1 << 31, 1, 0x15ae_43fd, 0x7f7f_ffff, 0x7f80_0000, 0x7f80_0001, 0xffc1_2345] {
        assert_eq!(through_text(&f32::from_bits(bits)).to_bits(), bits);
    }
    let scattered = (0..2000_u64).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    for bits in scattered.chain([1 << 63, 1, 0xfff << 52, 0x7ff << 52 | 1, u64::MAX]) {
        assert_eq!(through_text(&f64::from_bits(bits)).to_bits(), bits);
    }
}

#[test]
fn what_json_lacks_survives() {
    survives((u128::MAX, i128::MIN, u64::MAX, i64::MIN, u128::from(u64::MAX) + 1));
    survives(std::ffi::CString::new([1, 0xfe, b'"']).unwrap());
    survives([None, Some(None), Some(Some(None)), Some(Some(Some(7)))]);
    survives([None, Some(())]);
    survives(BTreeMap::from([((1, true), 'é'), ((2, false), '\0')]));
    survives(BTreeMap::from([("$int".to_owned(), "12".to_owned())]));
    survives(("10.0.0.1".parse::<std::net::IpAddr>().unwrap(), std::time::Duration::MAX));
}

#[test]
fn every_enum_representation_and_flatten_survive() {
    macro_rules! shapes {
        ($name:ident $($attribute:meta)?) => {
            #[derive(Serialize, Deserialize, PartialEq, Debug)]
            $(#[$attribute])?
            enum $name {
                Unit,
                Fields { limit: f32, inner: Option<Option<u8>> },
                Wrapped(BTreeMap<u8, i8>),
            }
            survives([
                $name::Unit,
                $name::Fields { limit: f32::INFINITY, inner: Some(None) },
                $name::Wrapped(BTreeMap::from([(7, -1)])),
            ]);
        };
    }
    shapes!(External);
    shapes!(Internal serde(tag = "type"));
    shapes!(Adjacent serde(tag = "type", content = "content"));
    shapes!(Untagged serde(untagged));

    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    enum Pair {
        Of(u8, u8),
    }
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Flat {
        pair: Pair,
        #[serde(flatten)]
        rest: BTreeMap<u32, External>,
    }
    survives(Flat { pair: Pair::Of(1, 2), rest: BTreeMap::from([(0, External::Unit)]) });
}

#[test]
fn ordinary_values_are_ordinary_json() {
    let value = BTreeMap::from([("a", (1, -2.5, Some("x\n"), None::<u8>, true))]);
    let text = Plain::from_serialize(&value).unwrap().to_text();
    assert_eq!(text, r#"{"a":[1,-2.5,"x\n",null,true]}"#);
}

#[test]
fn python_values_fill_rust_types() {
    let loose = read::<(f32, f32, bool, u8, [f64; 2])>("[1,0.1,1,3.0,[2,3]]").unwrap();
    assert_eq!(loose, (1.0, 0.1, true, 3, [2.0, 3.0]));
    assert_eq!(read::<BTreeMap<u8, u8>>(r#"{"4":5}"#).unwrap(), BTreeMap::from([(4, 5)]));
    assert_eq!(read::<BTreeMap<String, u8>>(r#"{"$map":[4,5]}"#).unwrap()["4"], 5);
    assert_eq!(read::<Vec<u8>>(r#"{"$bytes":"01ff"}"#).unwrap(), [1, 255]);
}

#[test]
fn values_that_mean_something_else_are_refused() {
    #[derive(Deserialize, Debug, PartialEq)]
    struct Group {
        lr: f32,
    }
    let errors = [
        read::<f32>("1e300").unwrap_err(),
        read::<bool>("2").unwrap_err(),
        read::<u8>("2.5").unwrap_err(),
        read::<u8>("256").unwrap_err(),
        read::<u8>(r#""2""#).unwrap_err(),
        read::<(u8, u8)>("[1,2,3]").unwrap_err(),
        read::<Group>(r#"{"$map":[0,1.0]}"#).unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::Mismatch), "{errors:?}");
    assert!(read::<Group>(r#"{"lr":"x"}"#).unwrap_err().to_string().starts_with("`lr`: "));
}

#[test]
fn damaged_text_is_a_format_error() {
    let tags = [r#"{"$f32":"00"}"#, r#"{"$map":[1]}"#, r#"{"$new":1}"#, r#"{"$some":1,"a":2}"#];
    for text in ["", "1 2", "[", r#"{"$bytes":"é"}"#].into_iter().chain(tags) {
        assert_eq!(Plain::from_text(text).unwrap_err().kind(), ErrorKind::Format, "{text}");
    }
}

#[test]
fn whatever_can_be_saved_can_be_read_and_deeper_is_a_limit() {
    let nest = |levels| {
        (0..levels).fold(Plain::Huge(u128::MAX), |inner, _| Plain::Map(vec![(Plain::Null, inner)]))
    };
    let deepest = Plain::from_serialize(&nest(limits::NESTING)).unwrap();
    assert_eq!(Plain::from_text(&deepest.to_text()).unwrap(), deepest);

    #[derive(Deserialize, Debug, PartialEq)]
    struct Endless(Option<Box<Endless>>);
    let errors = [
        Plain::from_serialize(&nest(limits::NESTING + 1)).unwrap_err(),
        Plain::from_serialize(&nest(1000)).unwrap_err(),
        Plain::from_text(&"[".repeat(1_000_000)).unwrap_err(),
        read::<Endless>("1").unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::Limit), "{errors:?}");
}
