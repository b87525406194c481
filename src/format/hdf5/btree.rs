//! Visiting every record of a B-tree, of either of the format's two versions.

use super::block::{Block, bytes_for};
use super::checksum::CHECKSUM_BYTES;
use super::file::{File, SIGNATURE_BYTES};
use crate::error::{Result, bail};
use crate::limits;

const NAME: &str = "B-tree node";

/// Calls `visit` with each key in the leaves of an old B-tree, and the address that follows it.
pub(super) fn visit_v1(
    file: &File<'_>,
    root: u64,
    key_bytes: usize,
    mut visit: impl FnMut(Block, u64) -> Result<()>,
) -> Result<()> {
    let address_bytes = file.encoding.address_bytes;
    // Each node that is still to be read, last first, with the level that it must have.
    let mut pending = vec![(root, None)];
    while let Some((address, expected_level)) = pending.pop() {
        let mut start = file.read(NAME, address, 8 + 2 * address_bytes)?;
        let body = address + start.left() as u64;
        start.expect_signature(b"TREE")?;
        start.skip(1)?;
        let (level, count) = (start.byte()?, start.count(2)?);
        check_depth(level.into())?;
        if expected_level.is_some_and(|expected| expected != level) {
            return Err(start.damaged("is not one level below its parent"));
        }
        let mut node = file.read(NAME, body, count * (key_bytes + address_bytes))?;
        let first_child = pending.len();
        for _ in 0..count {
            let (key, child) = (node.part(NAME, key_bytes)?, node.address()?);
            match level.checked_sub(1) {
                None => visit(key, child)?,
                below => pending.push((child, below)),
            }
        }
        pending[first_child..].reverse();
    }
    Ok(())
}

/// Calls `visit` with each record of a new B-tree, in no particular order.
pub(super) fn visit_v2(
    file: &File<'_>,
    address: u64,
    mut visit: impl FnMut(Block) -> Result<()>,
) -> Result<()> {
    let (address_bytes, length_bytes) = (file.encoding.address_bytes, file.encoding.length_bytes);
    let mut header =
        file.read_signed("B-tree", b"BTHD", address, 13 + address_bytes + length_bytes)?;
    header.skip(1)?;
    let (node_bytes, record_bytes, depth) = (header.count(4)?, header.count(2)?, header.count(2)?);
    header.skip(2)?;
    let Some(root) = header.optional_address()? else { return Ok(()) };
    check_depth(depth)?;
    let pointers = pointers(node_bytes, record_bytes, address_bytes, depth)
        .ok_or_else(|| header.damaged("has nodes that hold no record"))?;

    let mut pending = vec![(root, header.count(2)?, depth)];
    while let Some((address, count, level)) = pending.pop() {
        let Pointer { count_bytes, total_bytes } = pointers[level];
        let (signature, children) = match level {
            0 => (b"BTLF", 0),
            _ => (b"BTIN", count.saturating_add(1)),
        };
        let len = (count.saturating_mul(record_bytes))
            .saturating_add(children.saturating_mul(address_bytes + count_bytes + total_bytes))
            .saturating_add(1);
        let mut node = file.read_signed(NAME, signature, address, len)?;
        node.skip(1)?;
        for _ in 0..count {
            visit(node.part("B-tree record", record_bytes)?)?;
        }
        for _ in 0..children {
            pending.push((node.address()?, node.count(count_bytes)?, level - 1));
            node.skip(total_bytes)?;
        }
    }
    Ok(())
}

/// What follows a child's address: the number of its own records, and that of all below it.
#[derive(Clone, Copy)]
struct Pointer {
    count_bytes: usize,
    total_bytes: usize,
}

/// The pointers of each level, from the leaves up. Their sizes are not stored: each is just wide
/// enough for the most records that the level below can hold.
fn pointers(
    node_bytes: usize,
    record_bytes: usize,
    address_bytes: usize,
    depth: usize,
) -> Option<Vec<Pointer>> {
    let room = node_bytes.checked_sub(SIGNATURE_BYTES + 1 + CHECKSUM_BYTES)?;
    let mut most_below = room.checked_div(record_bytes)? as u64;
    let mut pointers = vec![Pointer { count_bytes: bytes_for(most_below), total_bytes: 0 }];
    for level in 1..=depth {
        let total_bytes = if level == 1 { 0 } else { bytes_for(most_below) };
        let pointer_bytes = address_bytes + pointers[0].count_bytes + total_bytes;
        let most = (room.checked_sub(pointer_bytes)? / (record_bytes + pointer_bytes)) as u64;
        most_below = (most + 1).saturating_mul(most_below).saturating_add(most);
        pointers.push(Pointer { total_bytes, ..pointers[0] });
    }
    Some(pointers)
}

fn check_depth(depth: usize) -> Result<()> {
    if depth >= limits::BTREE_LEVELS {
        bail!(Limit, "a B-tree has more than the limit of {} levels", limits::BTREE_LEVELS);
    }
    Ok(())
}
