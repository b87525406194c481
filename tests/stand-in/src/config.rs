//! The machine that the environment asks for.

use std::env;

pub struct Config {
    /// The card behind each ordinal.
    pub cards: Vec<Card>,
    pub capacity: u64,
    pub pools: bool,
    pub peer: bool,
    pub corrupt_peer: bool,
    pub dead_peer: bool,
    /// How many more requests for a primary context find the card full.
    pub full_for: u64,
}

/// A GPU, by its place in the machine.
#[derive(Clone, Copy, PartialEq)]
pub struct Card(pub u8);

impl Config {
    pub fn from_env() -> Self {
        let installed = (0..=u8::MAX).take(number("STRICT_CUDA_DEVICES", 2) as usize).map(Card);
        let installed: Vec<_> = installed.collect();
        Self {
            cards: match env::var("CUDA_VISIBLE_DEVICES") {
                Ok(list) => visible(&list, &installed),
                Err(_) => installed,
            },
            capacity: number("STRICT_CUDA_BYTES", 8 << 30),
            pools: !switch("STRICT_CUDA_NO_POOLS"),
            peer: !switch("STRICT_CUDA_NO_PEER"),
            corrupt_peer: switch("STRICT_CUDA_CORRUPT_PEER"),
            dead_peer: switch("STRICT_CUDA_DEAD_PEER"),
            full_for: number("STRICT_CUDA_FULL_FOR", 0),
        }
    }
}

impl Card {
    /// Cards differ in the first byte, so that a short prefix tells them apart.
    pub fn uuid(self) -> [u8; 16] {
        let mut uuid = *b"? stand-in card ";
        uuid[0] = self.0;
        uuid
    }

    fn answers_to(self, entry: &str) -> bool {
        match entry.strip_prefix("GPU-") {
            Some(prefix) => format!("{:032x}", u128::from_be_bytes(self.uuid()))
                .starts_with(&prefix.replace('-', "").to_lowercase()),
            None => entry.parse() == Ok(self.0),
        }
    }
}

/// The list ends at the first entry that does not name exactly one card. A repeat voids it.
fn visible(list: &str, installed: &[Card]) -> Vec<Card> {
    let mut cards = Vec::new();
    for entry in list.split(',') {
        let mut named = installed.iter().filter(|card| card.answers_to(entry.trim()));
        let (Some(card), None) = (named.next(), named.next()) else { break };
        if cards.contains(card) {
            return Vec::new();
        }
        cards.push(*card);
    }
    cards
}

pub fn switch(name: &str) -> bool {
    env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0")
}

fn number(name: &str, default: u64) -> u64 {
    match env::var(name) {
        Ok(text) if !text.is_empty() => {
            text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}"))
        }
        _ => default,
    }
}
