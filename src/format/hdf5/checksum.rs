//! The checksum that ends each structure of the newer kinds.

pub(super) const CHECKSUM_BYTES: usize = 4;

/// Bob Jenkins's `lookup3` hash, with a seed of 0.
pub(super) fn lookup3(bytes: &[u8]) -> u32 {
    let mut state = [0xdead_beef_u32.wrapping_add(bytes.len() as u32); 3];
    let mut blocks = bytes.chunks(12).peekable();
    while let Some(block) = blocks.next() {
        for (n, &byte) in block.iter().enumerate() {
            state[n / 4] = state[n / 4].wrapping_add(u32::from(byte) << (n % 4 * 8));
        }
        state = if blocks.peek().is_some() { mix(state) } else { finish(state) };
    }
    state[2]
}

/// Each round changes the first word and the last, and then the words take their neighbours' roles.
fn mix(state: [u32; 3]) -> [u32; 3] {
    [4, 6, 8, 16, 19, 4].into_iter().fold(state, |[a, b, c], bits| {
        [b, c.wrapping_add(b), a.wrapping_sub(c) ^ c.rotate_left(bits)]
    })
}

fn finish(state: [u32; 3]) -> [u32; 3] {
    let [b, c, a] = [14, 11, 25, 16, 4, 14, 24]
        .into_iter()
        .fold(state, |[a, b, c], bits| [b, (c ^ b).wrapping_sub(b.rotate_left(bits)), a]);
    // Seven rounds leave the words one place from where they began.
    [a, b, c]
}

#[test]
fn the_hash_gives_its_authors_values() {
    assert_eq!(lookup3(b""), 0xdead_beef);
    assert_eq!(lookup3(b"Four score and seven years ago"), 0x1777_0551);
}
