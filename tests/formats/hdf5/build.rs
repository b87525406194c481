//! HDF5 files that no writer makes, from the format's oldest structures, which have no checksums.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;

pub const NOWHERE: u64 = u64::MAX;

const SUPERBLOCK_BYTES: usize = 96;

/// Each method appends a structure, and gives its address.
pub struct Builder(Vec<u8>);

impl Builder {
    pub fn new() -> Self {
        Self(vec![0; SUPERBLOCK_BYTES])
    }

    pub fn next_address(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn add(&mut self, bytes: &[u8]) -> u64 {
        let address = self.next_address();
        self.0.extend(bytes);
        address
    }

    /// The file, with `object` as `w` in its root group.
    pub fn finish(mut self, object: u64) -> Vec<u8> {
        let root = self.group(&[("w", object)]);
        let addresses = words(&[0, NOWHERE, self.next_address(), NOWHERE, 0, root]);
        let start = [&b"\x89HDF\r\n\x1a\n\0\0\0\0\0\x08\x08\0\x04\0\x10\0\0\0\0\0"[..], &addresses];
        self.0[..72].copy_from_slice(&start.concat());
        self.0
    }

    pub fn group(&mut self, links: &[(&str, u64)]) -> u64 {
        let info = message(0x02, &[&[0, 0], &words(&[NOWHERE; 2])]);
        let links = links.iter().map(|&(name, object)| {
            message(0x06, &[&[1, 0, name.len() as u8], name.as_bytes(), &words(&[object])])
        });
        self.header(&links.chain([info]).collect::<Vec<_>>())
    }

    /// A matrix of bytes in deflated chunks, which the B-tree at `tree` lists.
    pub fn dataset(&mut self, shape: [u64; 2], chunk: [u32; 2], tree: u64) -> u64 {
        self.dataset_deflated(1, shape, chunk, tree)
    }

    /// The same with chunks that are deflated `times` over.
    pub fn dataset_deflated(
        &mut self,
        times: u8,
        shape: [u64; 2],
        [rows, columns]: [u32; 2],
        tree: u64,
    ) -> u64 {
        let chunk = [rows, columns, 1].map(u32::to_le_bytes);
        self.header(&[
            message(0x01, &[&[2, 2, 0, 1], &words(&shape)]),
            message(0x03, &[&[0x10, 0, 0, 0, 1, 0, 0, 0, 0, 0, 8, 0]]),
            message(0x08, &[&[3, 2, 3], &words(&[tree]), chunk.as_flattened()]),
            message(0x0b, &[&[2, times], &[1, 0, 0, 0, 0, 0].repeat(times.into())]),
        ])
    }

    pub fn header_that_continues_in_itself(&mut self) -> u64 {
        self.header(&[message(0x10, &[&words(&[self.next_address() + 16, 24])])])
    }

    /// Lists chunks, each by its first element, its address and its length.
    pub fn chunk_leaf(&mut self, chunks: &[([u64; 2], u64, usize)]) -> u64 {
        let entry = |&([row, column], start, len): &([u64; 2], u64, usize)| {
            [len as u64, row, column, 0, start]
        };
        self.node(0, &chunks.iter().map(entry).collect::<Vec<_>>())
    }

    pub fn chunk_node(&mut self, level: u8, children: &[u64]) -> u64 {
        self.node(level, &children.iter().map(|&child| [0, 0, 0, 0, child]).collect::<Vec<_>>())
    }

    fn node(&mut self, level: u8, entries: &[[u64; 5]]) -> u64 {
        let (count, siblings) = ((entries.len() as u16).to_le_bytes(), words(&[NOWHERE; 2]));
        self.add(
            &[&b"TREE\x01"[..], &[level], &count, &siblings, &words(entries.as_flattened())]
                .concat(),
        )
    }

    fn header(&mut self, messages: &[Vec<u8>]) -> u64 {
        let (prefix, messages) = ([1, 0, messages.len() as u8, 0, 1, 0, 0, 0], messages.concat());
        self.add(&[&prefix[..], &words(&[messages.len() as u64]), &messages].concat())
    }
}

fn message(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    let mut body = parts.concat();
    body.resize(body.len().next_multiple_of(8), 0);
    [&[kind, 0][..], &(body.len() as u16).to_le_bytes(), &[0; 4], &body].concat()
}

fn words(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

pub fn zlib(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
