//! The unit in `deploy/systemd`.

use crate::ROOT;
use crate::support::*;

#[test]
fn the_unit_is_valid_and_hardened() {
    if !(requires_program(&["systemd-analyze", "--version"]) && isolate()) {
        return;
    }
    let units = tempfile::tempdir().unwrap();
    let (units, binary) = (units.path().display(), env!("CARGO_BIN_EXE_sandgate"));
    shell(&format!(
        "mount -t tmpfs tmpfs /usr/local/bin && ln -s {binary} /usr/local/bin
         cp {ROOT}/deploy/systemd/sandgate.service {units}
         systemd-analyze security --offline=true --threshold=15 {units}/sandgate.service"
    ));
    // It reports a key that it does not know, and still exits with 0.
    let verify = format!("systemd-analyze verify --man=no {units}/sandgate.service 2>&1");
    assert_eq!(shell(&verify), "");
    shell(&format!(
        "install -D -m 644 -t {units}/sandgate.service.d {ROOT}/deploy/systemd/attach.conf"
    ));
    assert_eq!(shell(&verify), "");
}
