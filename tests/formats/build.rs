//! Files put together by hand, so that they can say what no writer would.

use std::io::Write;

use flate2::Compression;
use flate2::write::DeflateEncoder;

/// A file in a zip archive. Its fields go into the headers unchecked.
#[derive(Clone)]
pub struct Member {
    pub name: String,
    pub flags: u16,
    pub method: u16,
    pub crc: u32,
    pub len: u32,
    pub packed: Vec<u8>,
    /// Where the directory says that it starts, if not where it does.
    pub offset: Option<u32>,
}

pub fn stored(name: &str, data: &[u8]) -> Member {
    let (crc, len) = (crc32fast::hash(data), data.len() as u32);
    Member { name: name.into(), flags: 0, method: 0, crc, len, packed: data.into(), offset: None }
}

pub fn deflated(name: &str, data: &[u8]) -> Member {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(data).unwrap();
    Member { method: 8, packed: encoder.finish().unwrap(), ..stored(name, data) }
}

/// `head`, `part` so many `times`, and `tail`, without the cost of compressing them all.
pub fn repeated(name: &str, head: &[u8], part: &[u8], times: usize, tail: &[u8]) -> Member {
    // A flush ends the blocks on a whole byte, so that others can follow them.
    let blocks = |data| {
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(data).and_then(|()| encoder.flush()).unwrap();
        encoder.get_ref().clone()
    };
    let packed = [blocks(head), blocks(part).repeat(times), deflated("", tail).packed].concat();
    let mut crc = crc32fast::Hasher::new();
    [head].into_iter().chain(vec![part; times]).chain([tail]).for_each(|data| crc.update(data));
    let len = (head.len() + part.len() * times + tail.len()) as u32;
    Member { method: 8, crc: crc.finalize(), len, packed, ..stored(name, b"") }
}

pub fn zip(members: &[Member]) -> Vec<u8> {
    let (mut file, mut directory) = (Vec::new(), Vec::new());
    for Member { name, flags, method, crc, len, packed, offset } in members {
        let fields = [
            [20, *flags, *method, 0, 0].map(u16::to_le_bytes).as_flattened(),
            [*crc, packed.len() as u32, *len].map(u32::to_le_bytes).as_flattened(),
            &(name.len() as u32).to_le_bytes(),
        ]
        .concat();
        let (name, offset) = (name.as_bytes(), offset.unwrap_or(file.len() as u32).to_le_bytes());
        directory.extend([b"PK\x01\x02\x14\0", &fields[..], &[0; 10], &offset, name].concat());
        file.extend([b"PK\x03\x04", &fields[..], name, packed].concat());
    }
    let count = (members.len() as u16).to_le_bytes();
    let place = [directory.len() as u32, file.len() as u32].map(u32::to_le_bytes);
    [&file[..], &directory, b"PK\x05\x06\0\0\0\0", &count, &count, place.as_flattened(), &[0; 2]]
        .concat()
}

/// A `torch.save` file with these opcodes. If they refer to any, its storage `0` holds the bytes 0
/// to 15.
pub fn torch(opcodes: &[u8]) -> Vec<u8> {
    let mut members = vec![stored("a/data.pkl", &pickle(opcodes))];
    if opcodes.windows(7).any(|word| word == b"storage") {
        members.push(stored("a/data/0", &Vec::from_iter(0..16)));
    }
    zip(&members)
}

pub fn pickle(opcodes: &[u8]) -> Vec<u8> {
    [b"\x80\x02", opcodes, b"."].concat()
}

pub fn string(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

pub fn int(number: i64) -> Vec<u8> {
    [&b"\x8a\x08"[..], &number.to_le_bytes()].concat()
}

pub fn tuple(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [b"(".into(), items.into_iter().flatten().collect::<Vec<_>>(), b"t".into()].concat()
}

/// A dict from the opcodes of each key and value.
pub fn dict(pairs: impl IntoIterator<Item = (Vec<u8>, Vec<u8>)>) -> Vec<u8> {
    let items = pairs.into_iter().flat_map(|(key, value)| [key, value].concat());
    [b"}(".into(), items.collect::<Vec<_>>(), b"u".into()].concat()
}

pub fn call(module: &str, name: &str, arguments: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [format!("c{module}\n{name}\n").into(), tuple(arguments), b"R".into()].concat()
}

/// A `u8` tensor that views a storage of 16 elements.
pub fn tensor(storage: &str, offset: i64, shape: &[i64], strides: &[i64]) -> Vec<u8> {
    let class = b"ctorch\nByteStorage\n".into();
    let id = tuple([string("storage"), class, string(storage), string("cpu"), int(16)]);
    let axes = |axes: &[i64]| tuple(axes.iter().copied().map(int));
    let arguments = [[id, b"Q".into()].concat(), int(offset), axes(shape), axes(strides)];
    call("torch._utils", "_rebuild_tensor", arguments)
}

/// A legacy `torch.save` file: these opcodes, the keys of its storages, and then `rest`.
pub fn legacy(opcodes: &[u8], keys: &[&str], rest: &[u8]) -> Vec<u8> {
    let magic = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    let keys = tuple(keys.iter().copied().map(string));
    let pickles = [&magic[..], &int(1001), b"}", opcodes, &keys].map(pickle);
    [&pickles.concat(), rest].concat()
}

pub fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape})}}\n");
    [&b"\x93NUMPY\x01\0"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes(), data]
        .concat()
}

/// A NumPy array of bytes, from the opcodes of its data.
pub fn array(shape: &[i64], data: Vec<u8>) -> Vec<u8> {
    let dtype = [call("numpy", "dtype", [string("u1")]), tuple([int(3), string("|")]), b"b".into()];
    let shape = tuple(shape.iter().copied().map(int));
    call("numpy._core.numeric", "_frombuffer", [data, dtype.concat(), shape, string("C")])
}

pub fn bytes(data: &[u8]) -> Vec<u8> {
    [b"B", &(data.len() as u32).to_le_bytes()[..], data].concat()
}

/// The header of a tar archive's member, which says that `len` bytes follow.
pub fn tar_header(name: &str, kind: tar::EntryType, len: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_path(name).unwrap();
    header.set_entry_type(kind);
    header.set_size(len);
    header.set_cksum();
    header.as_bytes().into()
}

pub fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = Vec::new();
    for (name, data) in files {
        archive.extend(tar_header(name, tar::EntryType::Regular, data.len() as u64));
        archive.extend(*data);
        archive.resize(archive.len().next_multiple_of(512), 0);
    }
    [archive, vec![0; 1024]].concat()
}

pub fn gzip(data: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}
