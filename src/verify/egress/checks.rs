//! Runs the four egress checks, after collecting the facts that they share.

use super::canary::Canary;
use super::transparent::TransparentProxy;
use super::{dns, dns_client, parallel, proxy, tcp, udp};
use crate::model::{Name, Target};
use crate::netns::{CurrentNamespace, Routes};
use crate::verify::finding::Finding;

pub struct EgressFindings {
    pub proxy: Finding,
    pub direct: Finding,
    pub dns: Finding,
    pub udp: Finding,
}

pub fn check(canaries: &[Target], canary_name: Option<&Name>) -> EgressFindings {
    let name_servers = dns_client::name_servers();
    let check_dns = || dns::check(&name_servers, canary_name);
    let check_others = || {
        let sandgate = TransparentProxy::detect(name_servers.as_deref().unwrap_or_default());
        let sandgate = sandgate.as_ref();
        let routes = check_routes();
        let canaries = parallel::map(canaries, |target| Canary::probe(target, sandgate));
        let proxy = proxy::check(&canaries, sandgate);
        let direct = tcp::check(&canaries, sandgate, &routes);
        let udp = udp::check(&canaries, sandgate, &routes);
        (proxy, direct, udp)
    };
    let (dns, (proxy, direct, udp)) = parallel::join(check_dns, check_others);
    EgressFindings { proxy, direct, dns, udp }
}

/// Passes if no route leads out of the sandbox. The TCP and UDP checks fall back on this finding
/// when their probes are inconclusive.
fn check_routes() -> Finding {
    match Routes::of(&CurrentNamespace).and_then(|routes| routes.external_destinations()).as_deref()
    {
        Ok([]) => Finding::pass("no route leads through a gateway or to a public address"),
        Ok([first, ..]) => Finding::fail(format!("there is a route to {first}")),
        Err(error) => Finding::unknown(error.to_string()),
    }
}
