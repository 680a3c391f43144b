//! Reading the headers of a tar's entries as Go's `archive/tar` does, and so Docker and umoci.
//!
//! The tar library's own reader ends a pax record at any newline, which a name or an attribute may
//! have. It also knows no sparse file of the pax format, and has no bound on a header.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;

use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

const BLOCK: u64 = 512;
const CHECKSUM: Range<usize> = 148..156;
/// The headers of one entry, with its long names and attributes, are read into memory.
const MAX_HEADERS: u64 = 1 << 20;

/// What the headers of an entry in a tar say.
pub struct Entry {
    /// Its name, as it is written.
    pub path: Vec<u8>,
    /// What it leads to, if it is a link.
    pub target: Vec<u8>,
    /// The bytes of contents that follow the headers, before the padding.
    pub stored: u64,
    /// The size of the file, with any holes.
    pub(super) size: u64,
    /// Where in the file those contents go, in order.
    pub(super) extents: Vec<Range<u64>>,
    pub(super) header: Header,
    pub(super) records: Records,
}

impl Entry {
    /// Reads up to the contents of the next entry. `None` at the end of the tar.
    pub fn read(tar: &mut dyn Read) -> io::Result<Option<Self>> {
        let mut tar = tar.take(MAX_HEADERS);
        match read_headers(&mut tar) {
            Ok(None) | Err(_) if tar.limit() == 0 => {
                Err(io::Error::other("an entry has more than 1MiB of headers"))
            }
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(io::Error::other("it is cut short in a header"))
            }
            entry => entry,
        }
    }

    /// The bytes between its contents and the next entry.
    pub fn padding(&self) -> u64 {
        padding(self.stored)
    }

    /// The type that its own header gives.
    pub fn kind(&self) -> EntryType {
        self.header.entry_type()
    }

    /// Whether its contents are stored in pieces, with a map of where they go.
    pub fn is_sparse(&self) -> bool {
        self.kind().is_gnu_sparse()
            || self.records.values.keys().any(|key| key.starts_with(b"GNU.sparse."))
    }

    /// Takes the size and the extents of a sparse file, in any of GNU's four formats.
    fn read_sparse_map(&mut self, tar: &mut io::Take<impl Read>) -> io::Result<()> {
        let records = &self.records;
        let map = if self.kind().is_gnu_sparse() {
            self.size = self.header.as_gnu().ok_or_else(bad_map)?.real_size()?;
            map_in_headers(&self.header, tar)?
        } else if let Some(size) =
            records.number("GNU.sparse.size")?.or(records.number("GNU.sparse.realsize")?)
        {
            self.size = size;
            if let Some(name) = records.get("GNU.sparse.name") {
                self.path = name.into();
            }
            if records.get("GNU.sparse.major") == Some(&b"1"[..]) {
                let before = tar.limit();
                let map = map_in_contents(tar)?;
                self.stored = self.stored.checked_sub(before - tar.limit()).ok_or_else(bad_map)?;
                map
            } else {
                records.sparse_map.clone()
            }
        } else {
            vec![0, self.stored]
        };
        let (mut end, mut total) = (0, 0);
        for pair in map.chunks(2) {
            let &[start, length] = pair else { return Err(bad_map()) };
            if start < end || start > self.size || length > self.size - start {
                return Err(bad_map());
            }
            end = start + length;
            total += length;
            self.extents.push(start..end);
        }
        if total == self.stored { Ok(()) } else { Err(bad_map()) }
    }
}

/// The records of a pax header. Of two with one key, the later holds.
#[derive(Default)]
pub(super) struct Records {
    pub values: BTreeMap<Vec<u8>, Vec<u8>>,
    /// Offsets and lengths in turn.
    sparse_map: Vec<u64>,
}

impl Records {
    /// Each is `LENGTH KEY=VALUE\n`, where the length counts all of that.
    fn parse(mut text: &[u8]) -> Option<Self> {
        let mut records = Self::default();
        while !text.is_empty() {
            let space = memchr::memchr(b' ', text)?;
            let length = usize::try_from(decimal(&text[..space])?).ok()?;
            let (record, rest) = text.split_at_checked(length)?;
            let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = memchr::memchr(b'=', record)?;
            let (key, value) = (&record[..equals], &record[equals + 1..]);
            match key {
                b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                    for number in value.split(|byte| *byte == b',').filter(|it| !it.is_empty()) {
                        records.sparse_map.push(decimal(number)?);
                    }
                }
                _ => _ = records.values.insert(key.into(), value.into()),
            }
            text = rest;
        }
        Some(records)
    }

    /// An empty value leaves the say to the entry's own header.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.values.get(key.as_bytes()).map(Vec::as_slice).filter(|value| !value.is_empty())
    }

    pub fn number(&self, key: &str) -> io::Result<Option<u64>> {
        self.get(key).map(|value| decimal(value).ok_or_else(bad_records)).transpose()
    }
}

fn read_headers(tar: &mut io::Take<impl Read>) -> io::Result<Option<Entry>> {
    let (mut records, mut long_path, mut long_target) = (Records::default(), None, None);
    let header = loop {
        let Some(header) = read_header(tar)? else { return Ok(None) };
        match header.entry_type() {
            EntryType::XHeader => {
                records = Records::parse(&read_extension(&header, tar)?).ok_or_else(bad_records)?;
            }
            EntryType::GNULongName => long_path = until_nul(read_extension(&header, tar)?),
            EntryType::GNULongLink => long_target = until_nul(read_extension(&header, tar)?),
            // Go applies it to no entry, and takes the headers before it for its own.
            EntryType::XGlobalHeader => {
                read_extension(&header, tar)?;
                (records, long_path, long_target) = Default::default();
            }
            _ => break header,
        }
    };
    let path = long_path.or_else(|| records.get("path").map(Into::into));
    let path = path.unwrap_or_else(|| header.path_bytes().into());
    let target = long_target.or_else(|| records.get("linkpath").map(Into::into));
    let target = target.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
    let stored = match header.entry_type().as_byte() {
        // Links, devices, folders and pipes have no contents, whatever size they give.
        b'1'..=b'6' => 0,
        _ => records.number("size")?.map_or_else(|| header.entry_size(), Ok)?,
    };
    let mut entry =
        Entry { path, target, stored, size: stored, extents: Vec::new(), header, records };
    entry.read_sparse_map(tar)?;
    Ok(Some(entry))
}

fn read_header(tar: &mut impl Read) -> io::Result<Option<Header>> {
    let Some(header) = read_block(tar)? else {
        return match read_block(tar)? {
            Some(_) => Err(io::Error::other("it goes on after a block of zeros")),
            None => Ok(None),
        };
    };
    let mut bytes = *header.as_bytes();
    bytes[CHECKSUM].fill(b' ');
    // Some old writers add the bytes up as signed ones.
    let unsigned: i64 = bytes.iter().map(|byte| i64::from(*byte)).sum();
    let signed: i64 = bytes.iter().map(|byte| i64::from(*byte as i8)).sum();
    match header.cksum() {
        Ok(sum) if [unsigned, signed].contains(&i64::from(sum)) => Ok(Some(header)),
        _ => Err(io::Error::other("it is no tar, or a header has the wrong checksum")),
    }
}

/// `None` for a block of zeros, or if nothing is left.
fn read_block(tar: &mut impl Read) -> io::Result<Option<Header>> {
    let mut block = Vec::with_capacity(BLOCK as usize);
    tar.take(BLOCK).read_to_end(&mut block)?;
    match block.len() as u64 {
        _ if block.iter().all(|byte| *byte == 0) => Ok(None),
        BLOCK => Ok(Some(Header::from_byte_slice(&block).clone())),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// The contents of a header that describes the next one.
fn read_extension(header: &Header, tar: &mut impl Read) -> io::Result<Vec<u8>> {
    let size = header.entry_size()?;
    let mut contents = Vec::new();
    if tar.take(size).read_to_end(&mut contents)? as u64 != size {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    tar.read_exact(&mut [0; BLOCK as usize][..padding(size) as usize])?;
    Ok(contents)
}

/// The map of the old format: a few extents in the header, and the rest in further blocks.
fn map_in_headers(header: &Header, tar: &mut impl Read) -> io::Result<Vec<u64>> {
    let mut map = Vec::new();
    let mut add = |extents: &[GnuSparseHeader]| {
        for extent in extents.iter().take_while(|extent| !extent.is_empty()) {
            map.extend([extent.offset()?, extent.length()?]);
        }
        io::Result::Ok(())
    };
    let header = header.as_gnu().ok_or_else(bad_map)?;
    add(&header.sparse)?;
    let mut has_more = header.is_extended();
    while has_more {
        let mut block = GnuExtSparseHeader::new();
        tar.read_exact(block.as_mut_bytes())?;
        add(block.sparse())?;
        has_more = block.is_extended();
    }
    Ok(map)
}

/// The map of the format 1.0: whole blocks with a number on each line, the first of which counts the extents.
fn map_in_contents(tar: &mut impl Read) -> io::Result<Vec<u64>> {
    let (mut numbers, mut line) = (Vec::new(), Vec::new());
    loop {
        let mut block = [0; BLOCK as usize];
        tar.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(decimal(&line).ok_or_else(bad_map)?);
            line.clear();
            if numbers[0].checked_mul(2) == Some(numbers.len() as u64 - 1) {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

fn until_nul(mut name: Vec<u8>) -> Option<Vec<u8>> {
    name.truncate(memchr::memchr(0, &name).unwrap_or(name.len()));
    Some(name).filter(|name| !name.is_empty())
}

fn decimal(digits: &[u8]) -> Option<u64> {
    std::str::from_utf8(digits).ok()?.parse().ok()
}

fn padding(size: u64) -> u64 {
    size.wrapping_neg() % BLOCK
}

fn bad_records() -> io::Error {
    io::Error::other("an entry's extended header cannot be read")
}

fn bad_map() -> io::Error {
    io::Error::other("the map of a sparse file does not fit its contents")
}
