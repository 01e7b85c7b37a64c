//! Reads `--admin-token-file` for each request, so that the token can be rotated without a restart.
//!
//! A read that hangs cannot be cancelled. It is left behind on its thread, and there is a bound on
//! those threads.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::coalesced::Coalesced;
use crate::secrets::read_secret;

const READ_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_THREADS: usize = 8;

type ReadResult = Result<Arc<[u8]>, String>;

pub struct TokenFile {
    file: Arc<File>,
    /// This is replaced when its read hangs.
    reader: Mutex<Arc<Coalesced<ReadResult>>>,
}

struct File {
    path: PathBuf,
    threads: Semaphore,
    /// The device and inode numbers of the files that are being read.
    being_read: Mutex<HashSet<(u64, u64)>>,
}

impl TokenFile {
    pub fn new(path: PathBuf) -> Self {
        let file =
            File { path, threads: Semaphore::new(MAX_THREADS), being_read: Mutex::default() };
        Self { file: Arc::new(file), reader: Mutex::default() }
    }

    pub(super) async fn read(&self) -> ReadResult {
        let (file, reader) = (self.file.clone(), self.reader.lock().clone());
        let read =
            reader.run(move || file.read().map(Arc::from).map_err(|error| error.to_string()));
        timeout(READ_TIMEOUT, read).await.unwrap_or_else(|_| {
            let mut current = self.reader.lock();
            if Arc::ptr_eq(&current, &reader) {
                *current = Arc::default();
            }
            Err(format!("the read has not returned in {READ_TIMEOUT:?}"))
        })
    }
}

impl File {
    fn read(&self) -> io::Result<Vec<u8>> {
        let still_hanging = || io::Error::other("an earlier read has still not returned");
        let _permit = self.threads.try_acquire().map_err(|_| still_hanging())?;
        // A file that hangs gets only one thread, which leaves others for a file that replaces it.
        let metadata = fs::metadata(&self.path)?;
        let inode = (metadata.dev(), metadata.ino());
        if !self.being_read.lock().insert(inode) {
            return Err(still_hanging());
        }
        let token = read_secret(&self.path);
        self.being_read.lock().remove(&inode);
        token
    }
}
