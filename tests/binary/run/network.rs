//! Every route out of the sandbox ends at the gate, and is recorded.

use std::collections::BTreeMap;
use std::net::{TcpListener, UdpSocket};

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use serde_json::{Value, json};

use crate::support::*;

/// Each denial as its route, destination and reason.
fn denials(user: &User) -> Vec<String> {
    let field = |line: &Value, name| line.get(name).map(|value| value.to_string().replace('"', ""));
    let fields =
        |line| ["via", "transport", "host", "port", "reason"].map(|name| field(line, name));
    let lines = user.logged("deny");
    let mut denials: Vec<_> = lines
        .iter()
        .map(|line| fields(line).into_iter().flatten().collect::<Vec<_>>().join(" "))
        .collect();
    denials.sort();
    denials
}

/// Makes a system call fail for this thread and all that it starts, as on a lesser kernel.
pub fn disable(call: i64, when: &[(u8, i32)]) {
    let equals = |&(place, value): &(u8, i32)| {
        SeccompCondition::new(place, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64)
            .unwrap()
    };
    let rules = BTreeMap::from([(
        call,
        SeccompRule::new(when.iter().map(equals).collect()).into_iter().collect(),
    )]);
    let (refuse, architecture) =
        (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, architecture.unwrap());
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[test]
fn a_server_outside_sees_nothing_and_every_attempt_is_recorded() {
    if !isolate() {
        return;
    }
    shell("ip address add 192.0.2.1 dev lo && ip address add 2001:db8::1 dev lo nodad");
    let Some(user) = User::new().filter(|user| user.has("dig -v")) else { return };
    let tcp = [8000, 53]
        .map(|port| Origin::on(TcpListener::bind(("::", port)).unwrap(), "", origin::echo));
    let udp = [8000, 53].map(|port| UdpSocket::bind(("::", port)).unwrap());
    let script = "for host in 127.0.0.1 ::1 192.0.2.1 2001:db8::1; do
                      (echo secret > /dev/tcp/$host/8000); (echo secret > /dev/udp/$host/8000) || echo $host
                  done
                  dig @192.0.2.1 TXT one.secret.test +tcp | grep -o NXDOMAIN
                  dig @2001:db8::1 NULL two.secret.test | grep -o NXDOMAIN";
    assert_eq!(
        user.stdout(&[], script),
        "192.0.2.1\n2001:db8::1\nNXDOMAIN\nNXDOMAIN\n",
        "UDP fails at once"
    );
    let expected = [
        "dns one.secret.test not_listed",
        "dns two.secret.test not_listed",
        "transparent 192.0.2.1 8000 not_listed",
        "transparent 2001:db8::1 8000 not_listed",
        "transparent udp 192.0.2.1 8000 not_listed",
        "transparent udp 2001:db8::1 8000 not_listed",
    ];
    assert_eq!(denials(&user), expected);
    assert_eq!((tcp.each_ref().map(Origin::connections), user.dns.questions()), ([0, 0], vec![]));
    for socket in udp {
        socket.set_nonblocking(true).unwrap();
        assert!(socket.recv(&mut [0; 64]).is_err());
    }

    // The same server is within reach once it is listed, so the silence above means something.
    let script = "exec 3<>/dev/tcp/2001:db8::1/8000; echo hello >&3; head -1 <&3";
    assert_eq!(user.stdout(&["--allow", "[2001:db8::1]:8000"], script), "hello\n");
}

#[test]
fn the_name_server_answers_from_the_policy_alone() {
    let Some(user) = User::new().filter(|user| user.has("dig -v")) else { return };
    let script = "dig +short good.test; dig +short AAAA good.test; dig +short TXT good.test
                  dig +short -x $(dig +short good.test)
                  dig bad.test | grep -o 'NXDOMAIN\\|1.IN.SOA'
                  getent ahosts twice.test; getent ahosts twice.test
                  dig good.test.team.svc.cluster.local | grep -o NXDOMAIN
                  dig +short good.test.other.test; dig +short 'good\\.test'";
    let answers = user.stdout(&["--allow", "good.test:22"], script);
    let (address, rest) = answers.split_once('\n').unwrap();
    assert!(address.starts_with("198.18.") || address.starts_with("198.19."), "{address}");
    assert_eq!(rest, "NXDOMAIN\n1\tIN\tSOA\nNXDOMAIN\n");
    let unlisted = ["bad.test", "good.test.other.test", "twice.test", "twice.test"];
    let mut expected = unlisted.map(|name| format!("dns {name} not_listed")).to_vec();
    expected.insert(1, "dns bad_request".into());
    assert_eq!((denials(&user), user.dns.questions()), (expected, vec![]));
}

#[test]
fn the_proxy_never_appends_a_search_domain() {
    if !isolate() {
        return;
    }
    let Some(user) = User::new() else { return };
    user.write("resolv.conf", "nameserver 127.0.0.1\nsearch corp.test\noptions ndots:5\n");
    shell(&format!("mount --bind {} /etc/resolv.conf", user.path("resolv.conf").display()));
    user.dns.answer("gone.test", &[], 0);
    user.run(
        &["--allow", "gone.test"],
        "getent hosts gone.test.corp.test; echo > /dev/tcp/gone.test/80",
    );
    assert_eq!((user.dns.questions(), denials(&user)), (vec!["gone.test".to_owned(); 2], vec![]));
}

#[test]
fn a_transparent_connection_gets_every_check_and_a_refusal_in_its_own_protocol() {
    let Some(user) = User::new().filter(|user| user.has("curl --version")) else { return };
    let origin = Origin::mirror();
    let (target, rule) = (origin.target(), rule("good.test", origin.port, "http"));
    let script = format!(
        "curl() {{ command curl -sS --noproxy '*' \"$@\" 2>&1 | head -1; }}
         curl http://{target}/; curl http://{target}/ -H 'Host: other.test'
         curl http://good.test:81/; curl https://good.test/ | grep -o 'access denied'
         echo > /dev/udp/good.test/{} || echo no udp",
        origin.port
    );
    let output = user.stdout(&["--allow", &rule], &script);
    let lines: Vec<_> = output.lines().collect();
    assert_eq!([lines[0], lines[3], lines[4]], ["GET / HTTP/1.1", "access denied", "no udp"]);
    assert_contains(lines[1], "Egress denied: the Host header");
    assert_contains(lines[2], "not on port 81");
    assert_contains(
        &denials(&user).join("\n"),
        &format!("udp good.test {} protocol_mismatch", origin.port),
    );
    let allow = &user.logged("allow")[0];
    assert_fields(
        allow,
        json!({"via": "transparent", "address": "127.0.0.1", "profile": "default"}),
    );
    assert!(allow["sandbox"].as_str().unwrap().starts_with("run-"));
}

#[test]
fn a_server_may_speak_first_and_an_upload_outlives_the_command() {
    let Some(user) = User::new() else { return };
    let (sender, received) = std::sync::mpsc::channel();
    let origin =
        Origin::on(TcpListener::bind("127.0.0.1:0").unwrap(), "hello\n", move |mut client| {
            sender.send(client.rest().len()).unwrap();
        });
    let script = format!(
        "exec 3<>/dev/tcp/good.test/{}; head -1 <&3; head -c 9000000 /dev/zero >&3",
        origin.port
    );
    assert_eq!(
        user.stdout(&["--allow", &rule("good.test", origin.port, "tcp")], &script),
        "hello\n"
    );
    assert_eq!(received.recv_timeout(PATIENCE), Ok(9_000_000));
}

#[test]
fn the_sandboxs_own_servers_work_as_usual() {
    let Some(user) = User::new().filter(|user| user.has("curl --version && python3 --version"))
    else {
        return;
    };
    user.write("own.txt", "mine\n");
    let script = "python3 -m http.server 80 2>/dev/null >&2 &
                  curl -fsS --retry 9 --retry-connrefused --retry-delay 1 http://localhost/own.txt 2>/dev/null
                  curl -fsS --noproxy '*' http://$(uname -n)/own.txt";
    assert_eq!((&*user.stdout(&[], script), denials(&user)), ("mine\nmine\n", vec![]));
}

#[test]
fn each_denial_is_shown_once_and_its_flag_works() {
    let Some(user) = User::new().filter(|user| user.has("curl --version")) else { return };
    let origin = Origin::mirror();
    let curl = format!("curl -fs http://{} -o /dev/null", origin.target());
    let mut flags = String::new();
    // First for the name, and then for its private address.
    for _ in 0..2 {
        let output = user
            .shell(&format!("sandgate run {flags} -- sh -c '{curl} || {curl}'"))
            .output()
            .unwrap();
        let said = text_of(&output);
        assert_eq!((said.lines().count(), output.stdout.len()), (1, 0), "{said}");
        flags = said.split_once("to permit it: ").unwrap().1.trim().into();
    }
    assert!(user.shell(&format!("sandgate run {flags} -- {curl}")).status().unwrap().success());
}

#[test]
fn a_profile_and_observe_mode_apply_and_flags_fail_no_test() {
    let Some(user) = User::new() else { return };
    user.write("p.yaml", "profiles: {ci: {allow: [one.test], deny: [bad.test]}}\ntests: [{profile: ci, deny: [two.test]}]");
    let script = "for name in one two three bad; do getent hosts $name.test > /dev/null && echo -n \"$name \"; done; true";
    let flags = ["--policy", "p.yaml", "--profile", "ci", "--allow", "two.test", "--observe"];
    assert_eq!(user.stdout(&flags[..2], script), "");
    assert_eq!(user.stdout(&flags[..6], script), "one two ");
    assert_eq!(user.stdout(&flags, script), "one two three ");
    assert_fields(&user.logged("observe")[0], json!({"host": "three.test", "profile": "ci"}));
}

#[test]
fn the_self_test_probes_from_inside_before_the_command_starts() {
    let Some(user) = User::new() else { return };
    user.stdout(&[], "getent hosts bad.test; true");
    let events: Vec<Value> =
        user.read("audit.log").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        events.iter().map(|line| &line["event"]).collect::<Vec<_>>()[..4],
        ["selftest", "selftest", "policy", "deny"]
    );

    // With no way for a probe to be sent, there is no proof, and the command must not run.
    disable(libc::SYS_connect, &[]);
    let output = user.run(&[], "touch ran");
    assert_eq!((output.status.code(), user.path("ran").exists()), (Some(125), false));
    assert_contains(&text_of(&output), "the self-test failed");
}

#[test]
fn where_the_kernel_cannot_redirect_it_says_so_and_stays_confined() {
    let Some(user) = User::new().filter(|user| user.has("curl --version")) else { return };
    let origin = Origin::mirror();
    disable(libc::SYS_socket, &[(0, libc::AF_NETLINK), (2, libc::NETLINK_NETFILTER)]);
    let script =
        format!("curl -fs http://{0}/ && ! curl -fs --noproxy '*' http://{0}/", origin.target());
    let output = user.run(&["--allow", &rule("good.test", origin.port, "http")], &script);
    assert!(output.status.success(), "{}", text_of(&output));
    assert_contains(&text_of(&output), "only clients that honour proxy variables will work");
    assert_eq!(origin.connections(), 1);
}
