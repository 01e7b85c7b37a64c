//! An HTTPS origin that serves files and packages to real clients: curl, git, pip, npm and Cargo.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::origin::serve_http;
use super::tls::TestCa;
use super::{Origin, text_of};

pub struct PackageServer {
    pub ca: TestCa,
    pub origin: Origin,
    folder: TempDir,
}

impl PackageServer {
    /// Serves the files of a folder as `good.test` and `bad.test`.
    pub fn start() -> Self {
        let ca = TestCa::new();
        let folder = TempDir::new().unwrap();
        let root = folder.path().to_owned();
        fs::write(root.join("hello.txt"), "hello").unwrap();
        let origin = ca.origin(&["good.test", "bad.test"], move |stream| {
            serve_http(stream, |request| serve_file(&root, request));
        });
        Self { ca, origin, folder }
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://{}/{path}", self.origin.target())
    }

    /// Adds `repo.git`, whose one file is `hello.txt`.
    pub fn add_repository(&self) {
        self.shell(
            "git init -q work && cp hello.txt work && git -C work add . &&
             git -C work -c user.name=test -c user.email=test@example.com commit -qm first &&
             git clone -q --bare work repo.git && git -C repo.git update-server-info",
        );
    }

    /// Adds a Python index at `simple/`, whose one package is `demo`.
    pub fn add_wheel(&self) {
        self.shell(
            "mkdir -p simple/demo demo-1.0.dist-info
             printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n' > demo-1.0.dist-info/METADATA
             printf 'Wheel-Version: 1.0\nTag: py3-none-any\n' > demo-1.0.dist-info/WHEEL
             python3 -m zipfile -c demo-1.0-py3-none-any.whl demo-1.0.dist-info
             echo '<a href=\"/demo-1.0-py3-none-any.whl\">demo</a>' > simple/demo/index.html",
        );
    }

    /// Adds an npm registry at the root, whose one package is `demo`.
    pub fn add_npm_package(&self) {
        let tarball = self.url("demo.tgz");
        self.shell(&format!(
            r#"mkdir package && echo '{{"name":"demo","version":"1.0.0"}}' > package/package.json
               tar -czf demo.tgz package
               echo '{{"name":"demo","dist-tags":{{"latest":"1.0.0"}},"versions":{{"1.0.0":
                 {{"name":"demo","version":"1.0.0","dist":{{"tarball":"{tarball}"}}}}}}}}' > demo"#
        ));
    }

    /// Adds a sparse Cargo registry at `index/`, whose one crate is `demo`.
    pub fn add_crate(&self) {
        let downloads = self.url("{crate}.crate");
        self.shell(&format!(
            r#"mkdir -p demo-1.0.0/src index/de/mo && touch demo-1.0.0/src/lib.rs
               printf '[package]\nname = "demo"\nversion = "1.0.0"\n' > demo-1.0.0/Cargo.toml
               tar -czf demo.crate demo-1.0.0
               echo '{{"dl":"{downloads}"}}' > index/config.json
               printf '{{"name":"demo","vers":"1.0.0","deps":[],"features":{{}},"cksum":"%s"}}' \
                 "$(sha256sum demo.crate | cut -c-64)" > index/de/mo/demo"#
        ));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs a script in the served folder, and asserts that it succeeds.
    pub fn shell(&self, script: &str) {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&self.folder).env("GIT_CONFIG_GLOBAL", "/dev/null");
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{}", text_of(&output));
    }
}

fn serve_file(root: &Path, request: &str) -> (String, Vec<u8>) {
    let path = root.join(&request.split([' ', '?']).nth(1).unwrap()[1..]);
    match (fs::read(&path), fs::read(path.join("index.html"))) {
        (Ok(file), _) => ("200 OK".into(), file),
        (_, Ok(page)) => ("200 OK\r\nContent-Type: text/html".into(), page),
        _ => ("404 Not Found".into(), Vec::new()),
    }
}
