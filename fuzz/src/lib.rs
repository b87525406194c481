//! What the targets share: containers for their input, and the checks on whatever opens.

use paramtree::{AnyTensor, Checkpoint, ErrorKind, Load, Result, Source, StateDict};

/// Larger contents are only listed. The limits allow gigabytes, which would stall the fuzzer.
const READ_BYTES: usize = 64 << 10;

/// Opens a file in memory, and [reads](read) it.
pub fn read_file(file: Vec<u8>) -> Option<StateDict> {
    read(&accepted(Checkpoint::from_bytes(file))?)
}

/// The only reasons to refuse a file in memory are its format and the limits.
pub fn accepted<T>(result: Result<T>) -> Option<T> {
    if let Err(error) = &result {
        assert!(matches!(error.kind(), ErrorKind::Format | ErrorKind::Limit), "{error}");
    }
    result.ok()
}

/// Reads every value and tensor, and checks that the ways to read a tensor agree.
pub fn read(checkpoint: &Checkpoint) -> Option<StateDict> {
    let listed = StateDict::scan(checkpoint).expect("what opens can be listed");
    for (key, _) in checkpoint.plain_values().take(8) {
        _ = checkpoint.value::<serde_json::Value>(key);
    }
    _ = checkpoint.value::<serde_json::Value>("");

    if listed.iter().map(|(_, tensor)| tensor.byte_len()).fold(0, usize::saturating_add)
        > READ_BYTES
    {
        return None;
    }
    // The pickle target's archive has storages that most pickles leave unused.
    let unused = checkpoint.unreadable().map(|(key, _)| key).filter(|key| key.starts_with("data/"));
    let is_number = |key: &&str| key["data/".len()..].parse::<u8>().is_ok();
    let load = unused.filter(is_number).fold(Load::new(checkpoint), Load::ignore);
    let state = accepted(StateDict::read(load))?;
    // A chunk or a slice of a packed tensor may cut a block.
    for (key, tensor) in state.iter().filter(|(_, it)| it.dtype().block_len() == 1).take(4) {
        assert_eq!((tensor.dtype(), tensor.shape()), (listed[key].dtype(), listed[key].shape()));
        let whole = tensor.to_bytes().unwrap();
        let chunks = checkpoint
            .chunks(key, tensor.dtype(), whole.len() / 16 + tensor.dtype().block_len())
            .unwrap();
        let parts: Vec<_> = chunks.map(|chunk| chunk.unwrap().to_bytes().unwrap()).collect();
        assert_eq!(parts.concat(), whole, "the chunks of {key}");

        if let Some(&rows @ 1..) = tensor.shape().first()
            && (tensor.len() / rows).is_multiple_of(tensor.dtype().block_len())
            && tensor
                .shape()
                .last()
                .is_some_and(|len| len.is_multiple_of(tensor.dtype().block_len()))
        {
            let rest = checkpoint.read(Source::key(key).slice(0, 1..)).unwrap();
            assert_eq!(rest.to_bytes().unwrap(), whole[whole.len() / rows..], "a slice of {key}");
        }
    }
    Some(state)
}

/// Compares dtypes, shapes and bits.
pub fn assert_same(a: &AnyTensor, b: &AnyTensor) {
    assert_eq!((a.dtype(), a.shape()), (b.dtype(), b.shape()));
    assert_eq!(a.to_bytes().unwrap(), b.to_bytes().unwrap());
}

/// A safetensors file.
pub fn safetensors(header: &[u8], data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, data].concat()
}

/// A zip archive with the right checksums. Members are deflated as one stored block, if at all.
pub fn zip(members: &[(&str, &[u8])], deflate: bool) -> Vec<u8> {
    let (mut file, mut directory) = (Vec::new(), Vec::new());
    for &(name, data) in members {
        let (method, packed) = match u16::try_from(data.len()) {
            Ok(len) if deflate => {
                (8, [&[1][..], &len.to_le_bytes(), &(!len).to_le_bytes(), data].concat())
            }
            _ => (0, data.into()),
        };
        let sizes = [packed.len(), data.len(), name.len()].map(|len| (len as u32).to_le_bytes());
        let fields = [
            [20, 0, method, 0, 0].map(u16::to_le_bytes).as_flattened(),
            &crc32fast::hash(data).to_le_bytes(),
            sizes.as_flattened(),
        ]
        .concat();
        let (name, offset) = (name.as_bytes(), (file.len() as u32).to_le_bytes());
        directory.extend([b"PK\x01\x02\x14\0", &fields[..], &[0; 10], &offset, name].concat());
        file.extend([b"PK\x03\x04", &fields[..], name, &packed].concat());
    }
    let count = (members.len() as u16).to_le_bytes();
    let place = [directory.len() as u32, file.len() as u32].map(u32::to_le_bytes);
    [&file[..], &directory, b"PK\x05\x06\0\0\0\0", &count, &count, place.as_flattened(), &[0; 2]]
        .concat()
}
