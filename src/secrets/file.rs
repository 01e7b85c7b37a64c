//! Reads a key or a token from its file.

use std::fs::File;
use std::io::{
    Read, {self},
};
use std::path::Path;

const MAX_LEN: u64 = 64 * 1024;

/// The file's content, without the white space around it. It is never empty.
pub fn read_secret(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_LEN + 1).read_to_end(&mut bytes)? as u64 > MAX_LEN {
        return Err(io::Error::other("it is over 64 KiB"));
    }
    match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
        [] => Err(io::Error::other("it is empty")),
        secret => Ok(secret.into()),
    }
}
