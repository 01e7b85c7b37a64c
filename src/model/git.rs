//! The requests of Git's smart HTTP protocol and of Git LFS, as `git` rules see them.
//!
//! Only the plain spelling of a URL counts as such a request. A path that servers could read in
//! different ways, for example with `..` or a needless escape, is none, so no `git` rule allows it.

use std::borrow::Cow;
use std::sync::Arc;

use http::Method;
use percent_encoding::percent_decode_str;

/// In a ref pattern this stands for the sandbox's id. It is also the id under which a policy's
/// tests and the self-test's probes push.
pub const SANDBOX_PLACEHOLDER: &str = "{sandbox}";
pub const MAX_REF_LEN: usize = 1024;
const MAX_PATH_LEN: usize = 1024;
/// The folders below a repository in which servers have their LFS API and objects.
const LFS_FOLDERS: [&str; 2] = ["/info/lfs/", "/gitlab-lfs/"];

#[derive(Clone, Debug)]
pub struct GitRequest<'a> {
    /// The repository's path, decoded, with no `/` before it and no `.git` after it.
    pub repository: Cow<'a, str>,
    pub endpoint: GitEndpoint,
    pub body: &'a GitBody,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GitEndpoint {
    /// `info/refs?service=git-upload-pack`
    FetchDiscovery,
    UploadPack,
    /// `info/refs?service=git-receive-pack`
    PushDiscovery,
    ReceivePack,
    LfsBatch,
    LfsDownload,
    /// The upload of an object, its verification, or anything about locks.
    LfsWrite,
}

/// What a request does to a repository. This is the audit log's field `git`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[derive(strum::IntoStaticStr, strum::EnumString)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case")]
pub enum GitOperation {
    Fetch,
    Push,
    LfsDownload,
    LfsWrite,
    /// A batch request whose body has not been read, so it could be either of the two above.
    LfsBatch,
}

/// What is known about the body of a push or of an LFS batch request.
#[derive(Clone, Debug, Default)]
pub enum GitBody {
    /// It will be judged once it has been read.
    #[default]
    Pending,
    /// It would be forwarded without being judged, so it could say anything.
    Unread,
    Push(Arc<Push>),
    LfsDownload,
    LfsUpload,
}

#[derive(Debug)]
pub struct Push {
    /// The id of the sandbox that pushes.
    pub sandbox: Arc<str>,
    /// This is empty in the request with which git tests its credentials before a large push.
    pub updates: Vec<RefUpdate>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefUpdate {
    pub name: Box<str>,
    pub is_delete: bool,
}

impl<'a> GitRequest<'a> {
    pub(super) fn parse(
        method: &Method,
        path: &'a str,
        query: Option<&str>,
        body: &'a GitBody,
    ) -> Option<Self> {
        if path.len() > MAX_PATH_LEN {
            return None;
        }
        // Every request comes here, and `contains` is much faster than `split_once`.
        let folder = LFS_FOLDERS.into_iter().find(|folder| path.contains(folder));
        let in_lfs = folder.and_then(|folder| path.split_once(folder));
        let (repository, endpoint) = match (in_lfs, method.as_str(), query) {
            (Some((repository, rest)), method, _) => {
                (repository, lfs_endpoint(method, rest, query.is_some())?)
            }
            (None, "GET", Some("service=git-upload-pack")) => {
                (path.strip_suffix("/info/refs")?, GitEndpoint::FetchDiscovery)
            }
            (None, "GET", Some("service=git-receive-pack")) => {
                (path.strip_suffix("/info/refs")?, GitEndpoint::PushDiscovery)
            }
            (None, "POST", None) => match path.rsplit_once('/')? {
                (repository, "git-upload-pack") => (repository, GitEndpoint::UploadPack),
                (repository, "git-receive-pack") => (repository, GitEndpoint::ReceivePack),
                _ => return None,
            },
            _ => return None,
        };
        Some(Self { repository: parse_repository(repository)?, endpoint, body })
    }

    pub fn operation(&self) -> GitOperation {
        match (self.endpoint, self.body) {
            (GitEndpoint::FetchDiscovery | GitEndpoint::UploadPack, _) => GitOperation::Fetch,
            (GitEndpoint::PushDiscovery | GitEndpoint::ReceivePack, _) => GitOperation::Push,
            (GitEndpoint::LfsDownload, _) | (GitEndpoint::LfsBatch, GitBody::LfsDownload) => {
                GitOperation::LfsDownload
            }
            (GitEndpoint::LfsWrite, _) | (GitEndpoint::LfsBatch, GitBody::LfsUpload) => {
                GitOperation::LfsWrite
            }
            (GitEndpoint::LfsBatch, _) => GitOperation::LfsBatch,
        }
    }

    /// Returns the ref updates, if this is a push and they have been read.
    pub fn push(&self) -> Option<&'a Push> {
        match (self.endpoint, self.body) {
            (GitEndpoint::ReceivePack, GitBody::Push(push)) => Some(push),
            _ => None,
        }
    }
}

impl GitBody {
    pub fn push(sandbox: impl Into<Arc<str>>, updates: Vec<RefUpdate>) -> Self {
        Self::Push(Arc::new(Push { sandbox: sandbox.into(), updates }))
    }
}

impl RefUpdate {
    /// Returns `None` unless `name` is a full and valid ref name.
    pub fn new(name: &str, is_delete: bool) -> Option<Self> {
        is_ref_name(name).then(|| Self { name: name.into(), is_delete })
    }
}

/// Classifies the part of a path that follows an LFS folder. The server chooses the URL of an object,
/// so any is accepted that has an object id as one of its segments.
fn lfs_endpoint(method: &str, rest: &str, has_query: bool) -> Option<GitEndpoint> {
    let segments: Vec<_> = rest.split('/').collect();
    let is_plain = |segment: &&str| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_=".contains(&byte);
        !segment.is_empty() && segment.bytes().all(is_allowed) && !segment.starts_with("git-")
    };
    if !segments.iter().all(is_plain) {
        return None;
    }
    let is_id = |it: &&str| it.len() == 64 && it.bytes().all(|byte| byte.is_ascii_hexdigit());
    let has_id = segments.iter().any(is_id);
    match (method, &segments[..]) {
        // Some servers let a query parameter override a field of the body.
        ("POST", _) if has_query => None,
        ("POST", ["objects", "batch"]) => Some(GitEndpoint::LfsBatch),
        ("POST", [.., "verify"] | ["locks", _, "unlock"]) | ("GET" | "POST", ["locks"]) => {
            Some(GitEndpoint::LfsWrite)
        }
        (_, ["locks", ..]) => None,
        ("GET" | "HEAD", _) if has_id => Some(GitEndpoint::LfsDownload),
        ("PUT", _) if has_id => Some(GitEndpoint::LfsWrite),
        _ => None,
    }
}

/// Decodes the part of a path that names the repository. Only a space and the bytes outside ASCII
/// may be escaped, because a URL has no other way to write them.
fn parse_repository(path: &str) -> Option<Cow<'_, str>> {
    let path = path.strip_prefix('/')?;
    let path = path.strip_suffix(".git").unwrap_or(path);
    let is_needed = |escape: &str| matches!(escape.as_bytes(), [b'2', b'0', ..] | [b'8'..=b'9' | b'a'..=b'f' | b'A'..=b'F', ..]);
    let name = percent_decode_str(path).decode_utf8().ok()?;
    (path.split('%').skip(1).all(is_needed) && is_repository_name(&name)).then_some(name)
}

/// Returns whether every server reads `name` as one repository's path. On GitLab, the segment `-`
/// leads from a repository to its web pages.
pub fn is_repository_name(name: &str) -> bool {
    name.split('/').all(|segment| {
        !matches!(segment, "" | "-")
            && !segment.starts_with(' ')
            && !segment.ends_with(['.', ' '])
            && !segment.ends_with(".git")
            && segment.chars().all(|c| c.is_alphanumeric() || "-_.~+@ ".contains(c))
    })
}

/// Returns whether `name` is below `refs/` and follows the rules of git-check-ref-format(1).
pub fn is_ref_name(name: &str) -> bool {
    let is_valid =
        |part: &str| !(part.is_empty() || part.starts_with('.') || part.ends_with(".lock"));
    name.len() <= MAX_REF_LEN
        && name.starts_with("refs/")
        && !name.ends_with('.')
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
        && name.split('/').all(is_valid)
}

/// Returns whether a server could take the path for a part of Git's protocols, in any spelling.
pub(super) fn resembles_git(path: &[u8]) -> bool {
    let path = String::from_utf8_lossy(path).to_ascii_lowercase();
    let parts = ["/git-upload-pack", "/git-receive-pack", "/info/refs"];
    parts.iter().chain(&LFS_FOLDERS).any(|part| path.contains(part))
}
