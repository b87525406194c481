//! The tree: the derive, paths, visitors, ties, and moves between host devices.

mod common;
mod containers;
mod copies;
mod declared_ties;
mod derive;
mod generics;
mod hygiene;
mod moves;
mod pairs;
mod threads;
mod ties;
mod visitors;

// A program that uses the library's fixed names. It has to go on compiling just as it is written.
#[expect(dead_code)]
#[rustfmt::skip]
mod tour;
