//! A handle on a network namespace other than the proxy's.

mod sys;

use std::fs::{
    File, Metadata, {self},
};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{io, thread};

use nix::sched::{CloneFlags, unshare};
use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::Socket;

use super::routes::Routes;
use super::socket_factory::{CurrentNamespace, SocketFactory, SocketKind};

pub struct Namespace {
    /// While it is open, the kernel gives no other namespace the same inode.
    handle: File,
    inode: (u64, u64),
    path: PathBuf,
    /// Unlike the inode, it is never used again until the machine restarts. Linux 5.14 has it.
    pub cookie: Option<u64>,
}

impl Namespace {
    pub fn open(path: &Path) -> Result<Self, String> {
        let failed = |why: &dyn std::fmt::Display| {
            format!("{} {why}: give /run/netns/NAME or /proc/PID/ns/net", path.display())
        };
        let unopened = |error: io::Error| failed(&format_args!("cannot be opened ({error})"));
        let no_namespace = || failed(&"is no network namespace");
        // Asked first, since opening a pipe or a device can block or act.
        let filesystem = rustix::fs::statfs(path).map_err(|error| unopened(error.into()))?;
        if filesystem.f_type as u32 != libc::NSFS_MAGIC as u32 {
            return Err(no_namespace());
        }
        let handle = File::open(path).map_err(unopened)?;
        let inode = inode_of(&handle.metadata().map_err(unopened)?);
        if inode == inode_of(&fs::metadata("/proc/thread-self/ns/net").map_err(unopened)?) {
            return Err(format!(
                "{} is the proxy's own namespace: give the sandbox one of its own",
                path.display()
            ));
        }
        let namespace = Self { handle, inode, path: path.into(), cookie: None };
        let socket = namespace.socket(SocketKind::Udp { is_v6: false });
        let socket = socket.map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::INVAL) => no_namespace(),
            _ => format!(
                "cannot enter {}: {error}: the proxy needs CAP_SYS_ADMIN and CAP_NET_ADMIN",
                path.display()
            ),
        })?;
        Ok(Self { cookie: sys::namespace_cookie(&socket).ok(), ..namespace })
    }

    /// Creates an empty namespace, which lasts for as long as this handle or a socket in it does.
    pub fn create() -> io::Result<Self> {
        let path = PathBuf::from("/proc/thread-self/ns/net");
        let handle = on_new_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            File::open(&path)
        })?;
        Ok(Self { inode: inode_of(&handle.metadata()?), handle, path, cookie: None })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.inode == other.inode
    }

    /// Whether its path has stopped leading to it, as when its process has exited.
    pub fn is_orphaned(&self) -> bool {
        match fs::metadata(&self.path) {
            Ok(found) => inode_of(&found) != self.inode,
            Err(error) => error.kind() != io::ErrorKind::OutOfMemory,
        }
    }

    /// Fails if it has a link of its own. Nothing is sent to find that out.
    pub fn require_no_way_out(&self) -> io::Result<()> {
        let routes = Routes::of(self)?;
        let links = routes.outward_links()?;
        if links.is_empty() {
            return Ok(());
        }
        let reached: Vec<_> = routes.ways_out()?.iter().take(3).map(ToString::to_string).collect();
        let routed = match &reached[..] {
            [] => String::new(),
            _ => format!(", with a route to {}", reached.join(", ")),
        };
        Err(io::Error::other(format!(
            "the namespace has another way out, the link {}{routed}: start the sandbox with no \
             network, or use the gateway",
            links.join(", ")
        )))
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl SocketFactory for Namespace {
    fn socket(&self, kind: SocketKind) -> io::Result<Socket> {
        on_new_thread(|| {
            move_into_link_name_space(self.as_fd(), Some(LinkNameSpaceType::Network))?;
            CurrentNamespace.socket(kind)
        })
    }
}

/// The thread ends with `work`, so that none of the proxy's can be left in another namespace.
fn on_new_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn inode_of(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}
