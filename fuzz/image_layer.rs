//! The tar of a layer, applied twice so that its entries meet its own links. Nothing outside the root changes.
#![no_main]

use std::fs;
use std::os::unix::fs::MetadataExt;

use sandboxer_guest::layer::{Amount, Owners, unpack};
use sandboxer_guest::tree::{Force, remove};

const BLOCK: usize = 512;
const CHECKSUM: std::ops::Range<usize> = 148..156;

/// Gives each block that looks like a header the checksum that a mutation has spoilt.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut tar = bytes.to_vec();
    for block in tar.chunks_exact_mut(BLOCK).filter(|block| block[257..].starts_with(b"ustar")) {
        block[CHECKSUM].fill(b' ');
        let sum: u32 = block.iter().map(|byte| u32::from(*byte)).sum();
        block[CHECKSUM].copy_from_slice(format!("{sum:07o}\0").as_bytes());
    }
    tar
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
    let (root, outside) = (scratch.path().join("root"), scratch.path().join("outside"));
    fs::create_dir(&root).unwrap();
    fs::write(&outside, "kept").unwrap();
    let stamps = || {
        [scratch.path(), &outside]
            .map(|path| path.metadata().map(|it| (it.ctime(), it.ctime_nsec())).unwrap())
    };
    let before = stamps();
    let tar = with_checksums(bytes);
    for _ in 0..2 {
        let _ = unpack(&tar[..], &root, Owners::Dropped, Amount { bytes: 1 << 20, entries: 100 });
    }
    assert_eq!(stamps(), before);
    remove(rustix::fs::CWD, root.as_os_str(), Force::Yes).unwrap();
});
