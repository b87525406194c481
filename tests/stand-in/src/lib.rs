//! A strict stand-in for the CUDA driver: memory, streams, events and graphs. A kernel only takes time.
//!
//! It is the slowest GPU that the rules allow. Work runs only when the host waits for it, so a
//! missing wait gives wrong bytes every time. Fresh memory holds garbage, device addresses and freed
//! pinned memory fault when the host touches them, and a pool hands out old bytes. Each wait trims a
//! pool to its release threshold. Streams and threads have clocks, which show who waits for a kernel.
//! Races, use after free, wrong contexts, spoilt captures, leaks and a pinned source that changes under a copy are
//! counted, and printed as `strict-cuda: VIOLATION`. It says nothing about speed.
//!
//! | Control | Meaning |
//! |---|---|
//! | `STRICT_CUDA_DEVICES`, `STRICT_CUDA_BYTES` | GPUs (2), and bytes on each (8 GiB). |
//! | `CUDA_VISIBLE_DEVICES` | Picks among them, by index or by the start of a UUID. |
//! | `STRICT_CUDA_NO_POOLS`, `STRICT_CUDA_NO_PEER` | The GPUs lack that feature. |
//! | `STRICT_CUDA_CORRUPT_PEER` | Copies between GPUs succeed, and deliver wrong bytes. |
//! | `STRICT_CUDA_DEAD_PEER` | Copies between GPUs succeed, and write nothing. |
//! | `STRICT_CUDA_FULL_FOR` | This many requests for a primary context find the card full. |
//! | `STRICT_CUDA_ABORT` | The first violation aborts the process. |
//! | `strict_fail_nth(kind, n)` | The nth next `alloc`, `host_alloc` or `copy` fails; 0 disarms. |
//! | `strict_counter(name)` | A field of `Counters`, this thread's `clock_ms`, or -1. |
//!
//! Only the calls in use are exported. cudarc panics with the name of any other.

#![cfg(target_os = "linux")]
// The whole crate is a C interface.
#![allow(unsafe_code)]

mod api;
mod config;
mod driver;
mod ledger;
mod schedule;
mod status;
mod storage;
