//! `--host-port`, `--publish`, `--socket` and `--ssh-agent` open what they name and nothing else, and
//! the sandbox's own loopback stays inside it under every name.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixListener;

use serde_json::json;

use crate::support::*;

fn developer() -> Option<User> {
    User::developer().filter(|user| user.has("curl --version && python3 --version"))
}

fn host_server(address: &str) -> Origin {
    Origin::on(TcpListener::bind(address).unwrap(), "", |client| {
        origin::serve_http(client.0.into_inner(), |_| ("200 OK".into(), b"host\n".into()));
    })
}

/// Starts a web server in the sandbox, whose page says `inside`.
fn serve_inside(user: &User, run: &mut LiveRun, address: &str, port: u16) {
    user.write("index.html", "inside\n");
    run.output_of(&format!("python3 -m http.server -b {address} {port} >/dev/null 2>&1 &"));
    let check = format!("(: </dev/tcp/{address}/{port}) 2>/dev/null && echo up");
    eventually("the server to start", || (run.output_of(&check) == "up").then_some(()));
}

#[test]
fn a_host_port_leads_to_that_port_alone_and_is_logged() {
    let Some(user) = developer() else { return };
    let _named = ["127.0.0.1:80", "[::1]:8001"].map(host_server);
    let others = ["127.0.0.1:8002", "127.0.0.2:8001"].map(host_server);
    let script = "for url in localhost 127.0.0.1 [::1] localhost:8001 127.0.0.1:8001; do
                      curl -sg $url; curl -sg --noproxy '' $url
                  done
                  for url in localhost:8002 127.0.0.2:8001; do
                      curl -fs $url || curl -fs --noproxy '' $url || echo closed
                  done";
    let flags = ["--host-port", "80", "--host-port", "http://localhost:8001/", "--host-port", "80"];
    assert_eq!(user.stdout(&flags, script), "host\n".repeat(10) + "closed\nclosed\n");
    assert_eq!(others.each_ref().map(Origin::connections), [0, 0]);
    assert_eq!(user.logged("allow").len(), 10);
    // Two of them are plain requests to the proxy, which have no `close` line.
    assert_eq!(user.logged("close").len(), 8);
    assert_fields(
        &user.logged("allow")[0],
        json!({"host": "localhost", "port": 80, "address": "127.0.0.1", "source": "--host-port"}),
    );
}

#[test]
fn a_connection_that_is_still_being_dialled_at_exit_is_logged() {
    let Some(user) = developer() else { return };
    // Once this backlog is full, the kernel ignores further attempts.
    let server = TcpListener::bind("127.0.0.1:8000").unwrap();
    socket2::SockRef::from(&server).listen(1).unwrap();
    let script = "python3 -c \"import socket, time
held = [socket.create_connection(('127.0.0.1', 8000)) for _ in range(6)]
time.sleep(1)\"";
    user.stdout(&["--host-port", "8000"], script);
    assert_eq!(user.logged("allow").len() + user.logged("error").len(), 6);
}

#[test]
fn a_host_port_is_judged_and_self_tested_and_skips_the_upstream_proxy() {
    let Some(user) = developer() else { return };
    let (server, upstream) = (host_server("127.0.0.1:8000"), Origin::mirror());
    let output =
        user.run(&["--host-port", "8000", "--deny", "localhost"], "curl -s localhost:8000");
    assert_contains(
        &text_of(&output),
        "denied localhost:8000 (deny_rule); a deny rule wins over --host-port",
    );
    assert_eq!(server.connections(), 0);

    let url = format!("http://127.0.0.1:{}", upstream.port);
    let flags = ["--host-port", "8000", "--upstream-proxy", &url];
    assert_eq!(user.stdout(&flags, "curl -s localhost:8000"), "host\n");
    assert_eq!(upstream.connections(), 0);

    let output = user.run(&["--host-port", "8001"], "curl -s localhost:8001");
    assert_contains(&text_of(&output), "failed localhost:8001 (connection_refused)");

    let probes = |flags: &[&str]| {
        user.stdout(flags, "true");
        let stages = user.logged("selftest").into_iter().rev().take(2);
        stages.map(|stage| stage["probes"].as_u64().unwrap()).sum::<u64>()
    };
    let same_rule = ["--allow", &rule("localhost", 8000, "tcp")];
    assert!(probes(&["--host-port", "8000"]) > probes(&same_rule), "its listeners get probes too");
}

#[test]
fn a_published_port_leads_from_the_hosts_loopback_to_a_server_inside() {
    let Some(user) = developer() else { return };
    shell("ip address add 192.0.2.1 dev lo");
    let mut run =
        LiveRun::start(&user, &["--name", "web", "--publish", "3000", "--publish", "8080:80"]);
    let get = |url: &str| shell(&format!("curl -sg --noproxy '*' {url} || echo closed"));
    assert_eq!(get("localhost:3000"), "closed\n");
    run.await_notice("cannot reach published port 3000");

    for (address, port) in [("::1", 3000), ("127.0.0.1", 80), ("0.0.0.0", 3001)] {
        serve_inside(&user, &mut run, address, port);
    }
    assert_eq!(["127.0.0.1:3000", "[::1]:3000", "localhost:8080"].map(get), ["inside\n"; 3]);
    assert_eq!(["192.0.2.1:3000", "localhost:80", "localhost:3001"].map(get), ["closed\n"; 3]);

    let output = user.run(&["--publish", "3000"], "true");
    assert_eq!(output.status.code(), Some(2));
    assert_contains(&text_of(&output), "Choose another port with --publish PORT:3000");

    assert!(user.shell("sandgate sandbox block web").output().unwrap().status.success());
    assert_eq!(get("localhost:8080"), "closed\n");
    drop(run);
    assert!(TcpStream::connect("127.0.0.1:8080").is_err());
}

#[test]
fn every_name_of_the_sandboxs_loopback_stays_inside() {
    let Some(user) = developer() else { return };
    let host = host_server("[::]:8000");
    let mut run = LiveRun::start(&user, &[]);
    serve_inside(&user, &mut run, "::", 8000);
    let names = "localhost LOCALHOST. app.localhost localhost.localdomain ip6-localhost $(uname -n) \
                 127.0.0.1 127.0.0.2 127.1 2130706433 0.0.0.0 0 [::1] [::] [::ffff:127.0.0.1]";
    let python = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())";
    for name in names.replace("$(uname -n)", "$HOSTNAME").split_whitespace() {
        for client in [
            "curl -sSg",
            "curl -sSg --noproxy '*'",
            "curl -sSg --noproxy ''",
            "curl -sSg --noproxy '' --proxytunnel",
            "curl -sSg --noproxy '' --proxy socks5h://${http_proxy#http://}",
            &format!("python3 -c '{python}'"),
        ] {
            let line = format!("{client} \"http://{name}:8000/\"");
            assert_eq!(run.output_of(&line), "inside", "{line}");
        }
    }
    assert_eq!((host.connections(), user.logged("deny")), (0, vec![]));
}

#[test]
fn a_request_for_the_sandboxs_loopback_stays_inside_on_a_connection_that_has_been_used() {
    let Some(user) = developer() else { return };
    let _host = host_server("127.0.0.1:8001");
    let python = r#"
import http.client, http.server, os, threading
class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = b""
        if "Content-Length" in self.headers:
            body = self.rfile.read(int(self.headers["Content-Length"]))
        else:
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n%s %d" % (self.path.encode(), body.count(b"x")))
server = http.server.HTTPServer(("127.0.0.1", 8000), Echo)
threading.Thread(target=server.serve_forever, daemon=True).start()
for body in [b"", b"x" * 3000000, [b"x" * 70000, b"xx"], None]:
    proxy = http.client.HTTPConnection(os.environ["http_proxy"][7:])
    proxy.request("GET", "http://localhost:8001/")
    assert proxy.getresponse().read() == b"host\n" and proxy.sock
    if body is None:
        proxy.sock.sendall(b"CONNECT 127.1:8000 HTTP/1.1\r\n\r\n")
        assert b" 200 " in proxy.sock.recv(99)
    proxy.request("POST", "/tunnel" if body is None else "http://0.0.0.0:8000/a?b", body)
    print(proxy.getresponse().read().decode())
"#;
    user.write("client.py", python);
    let output = user.stdout(&["--host-port", "8001"], "python3 client.py");
    assert_eq!(output, "/a?b 0\n/a?b 3000000\n/a?b 70002\n/tunnel 0\n");
}

#[test]
fn a_rule_or_a_denial_for_localhost_names_host_port() {
    let Some(user) = developer() else { return };
    for rule in
        ["localhost:8080", "127.0.0.1:8080", "[::1]:8080", "0.0.0.0:8080", "app.localhost:8080"]
    {
        assert_contains(&text_of(&user.run(&["--allow", rule], "true")), "use --host-port 8080");
    }
    user.write("p.yaml", "allow: [localhost]");
    let output = text_of(&user.run(&["--policy", "p.yaml"], "true"));
    assert_contains(&output, "(p.yaml:1) names the sandbox's own loopback");
    let flags = ["--allow", "localhost:8080", "--host-port", "8080", "--allow", "10.0.0.0/8:80"];
    assert_eq!(text_of(&user.run(&flags, "true")), "");

    let mut run = LiveRun::start(&user, &["--name", "web"]);
    for host in ["localhost", "127.0.0.1", "[::1]"] {
        let body = run.output_of(&format!("curl -sg --noproxy '' {host}:8080"));
        assert!(
            body.ends_with("to permit it: --host-port 8080") && !body.contains("/requests"),
            "{body}"
        );
        let output =
            user.shell(&format!("sandgate sandbox allow web '{host}:8080'")).output().unwrap();
        assert!(!output.status.success());
        assert_contains(&text_of(&output), "start the run again with --host-port 8080");
    }
    run.await_notice("to permit it: --host-port 8080");
}

#[test]
fn only_a_rule_sends_a_loopback_address_to_the_host_and_the_messages_say_so() {
    let Some(user) = developer() else { return };
    let host = host_server("0.0.0.0:8001");
    let curl = |name: &str| format!("curl -fs --noproxy '' {name}:8001");
    let denial = text_of(&user.run(&[], &curl("127.0.0.2")));
    assert_contains(
        &denial,
        "no server inside the sandbox took it. A rule would send it to the host's",
    );
    assert_contains(&denial, "to permit it: --allow 127.0.0.2:8001");
    let denial = text_of(&user.run(&[], &curl("localhost.localdomain")));
    assert_contains(&denial, "connect to localhost, and use --host-port 8001");
    assert_eq!(host.connections(), 0);

    for (name, flags) in [
        ("127.0.0.2", &["--allow", "127.0.0.2:8001"][..]),
        ("127.0.0.2", &["--allow", "127.0.0.0/8:8001", "--host-port", "8001"]),
        ("127.0.0.1", &["--allow", "127.0.0.1:8001"]),
        ("localhost", &["--allow", "{host: localhost:8001, networks: 127.0.0.1}"]),
    ] {
        let output = user.run(flags, &curl(name));
        assert_eq!(output.stdout, b"host\n", "{flags:?}");
        assert_contains(&text_of(&output), "opens the host's loopback, but only to a client that");
    }
    let mut run = LiveRun::start(&user, &["--allow", "127.0.0.2:8001"]);
    serve_inside(&user, &mut run, "0.0.0.0", 8001);
    assert_eq!(run.output_of("curl -s --noproxy '*' 127.0.0.2:8001"), "inside");
    assert_eq!(run.output_of(&curl("127.0.0.3")), "inside");
}

#[test]
fn a_port_or_socket_that_cannot_work_is_refused_with_its_fix() {
    let Some(user) = User::new() else { return };
    user.write("file", "");
    for (flags, message) in [
        ("--host-port 0", "from 1 to 65535"),
        ("--host-port 80,443", "repeat the flag"),
        ("--host-port 53", "name server"),
        ("--publish 0.0.0.0:80:80", "on the host's loopback"),
        ("--publish 80/udp", "Only TCP"),
        ("--publish 8000 --host-port 8000", "cannot both"),
        ("--socket missing", "a socket that exists already"),
        ("--socket file", "not a Unix socket"),
        ("--ssh-agent", "SSH_AUTH_SOCK, which is not set"),
        ("--deny a.test,b.test", "--deny a.example.com"),
    ] {
        let output = user.shell(&format!("sandgate run {flags} -- true")).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{flags}");
        assert_contains(&text_of(&output), message);
    }
}

#[test]
fn a_kept_socket_is_reachable_and_its_neighbours_are_not() {
    let Some(user) = developer() else { return };
    // `run` hides the whole of this folder.
    shell("mount -t tmpfs tmpfs /run && mkdir -p /run/user/4321/deep");
    let in_folder = ["/run/user/4321/deep/kept", "/run/user/4321/deep/other"];
    let sockets =
        [&[user.path("kept"), user.path("other")][..], &in_folder.map(Into::into)].concat();
    for path in sockets {
        let listener = UnixListener::bind(&path).unwrap();
        shell(&format!("chmod 777 {}", path.display()));
        std::thread::spawn(move || {
            listener.incoming().for_each(|it| drop(it.unwrap().write(b"open")))
        });
    }
    std::os::unix::fs::symlink(in_folder[0], user.path("link")).unwrap();
    let python = "import socket, sys
for path in sys.argv[1:]:
    s = socket.socket(socket.AF_UNIX)
    print('closed' if s.connect_ex(path) else s.recv(9).decode())";
    let script = format!(
        "python3 -c \"{python}\" kept other link {}; echo $DOCKER_HOST",
        in_folder.join(" ")
    );
    let output = |flags: &[&str]| {
        let mut command = user.confined(flags, &script);
        text_of(&command.env("DOCKER_HOST", format!("unix://{}", in_folder[0])).output().unwrap())
    };
    assert_eq!(output(&[]), "closed\n".repeat(5) + "\n");
    let expected = format!("open\nclosed\nopen\nopen\nclosed\nunix://{}\n", in_folder[0]);
    assert_eq!(output(&["--socket", "kept", "--socket", "link"]), expected);
}

#[test]
fn ports_the_sandbox_commands_and_the_approvals_work_under_harden() {
    let Some(user) = developer() else { return };
    let _server = host_server("127.0.0.1:8000");
    user.write("app/sandgate.yaml", "allow: [{host: good.test, methods: GET}]");
    user.write("app/index.html", "inside\n");
    let script = r#"set -e; cd app; sandgate trust >/dev/null
        sandgate run --harden --name web --host-port 8000 --publish 3000 -- sh -c '
            python3 -m http.server 3000 >/dev/null 2>&1 &
            curl -s localhost:8000; getent hosts good.test >/dev/null && echo approved
            grep -c sandgate ~/.pki/nssdb/pkcs11.txt
            for _ in $(seq 200); do getent hosts new.test >/dev/null && echo granted && exit; sleep 0.2; done' &
        page=$(curl -fs --retry 20 --retry-all-errors --retry-delay 1 localhost:3000)
        sandgate sandbox allow web new.test >/dev/null; wait; echo $page
        sandgate run --isolate --write ~ -- sandgate trust --revoke 2>&1 | grep -o 'outside any sandbox'"#;
    let output = user.shell(script).output().unwrap();
    let expected = "host\napproved\n2\ngranted\ninside\noutside any sandbox\n";
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{}", text_of(&output));
}
