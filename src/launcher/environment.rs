//! The variables that the command finds.

use std::process::Command;

use super::{Access, host_sockets};

pub fn prepare(command: &mut Command, access: &Access) {
    let proxy = format!("http://127.0.0.1:{}", access.proxy_port);
    // curl and wget read only lower case, and some programs only upper.
    let both_cases = |name: &str| [name.to_owned(), name.to_uppercase()];
    for (name, value) in
        [("http_proxy", &*proxy), ("https_proxy", &proxy), ("no_proxy", "localhost,127.0.0.1,::1")]
    {
        command.envs(both_cases(name).map(|name| (name, value)));
    }
    // What these point to is out of reach.
    let stale = ["all_proxy", "ftp_proxy"].into_iter().flat_map(both_cases);
    for name in stale.chain(host_sockets::VARIABLES.map(String::from)) {
        command.env_remove(name);
    }
    // It may hold a password.
    command.env_remove("SANDGATE_UPSTREAM_PROXY");
    if !access.is_redirected {
        command.env("NODE_USE_ENV_PROXY", "1");
    }
}
