//! A tar archive, with the checksum of each header set so that changes reach the fields.
#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let mut file = file.to_vec();
    for header in file.as_chunks_mut::<512>().0.iter_mut().filter(|it| it[257..262] == *b"ustar") {
        // The checksum counts its own field as spaces.
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..156].copy_from_slice(format!("{sum:07o}\0").as_bytes());
    }
    paramtree_fuzz::read_file(file);
});
