//! The command line and configuration of each peer.
//!
//! Each has the same job: it allows the listed hosts, logs every attempt, and caches nothing. It
//! runs as one process, listens on port 3128, and reads the list from the file `hosts`.

use std::path::Path;

use crate::load::Load;
use crate::origin::{self, HOST, SECRET};
use crate::workloads::Entry;

pub struct PeerConfig {
    /// The path of the configuration file is appended to this.
    pub command: &'static [&'static str],
    pub text: String,
    /// What follows each name in the file `hosts`.
    pub host_suffix: &'static str,
}

pub fn nginx(entry: &Entry, folder: &Path, origin_ca: &Path) -> PeerConfig {
    let (dir, origin_ca) = (folder.display(), origin_ca.display());
    // nginx cannot decrypt what is inside a CONNECT tunnel, so it takes TLS directly.
    let server = if entry.is_inspected {
        format!(
            "listen 127.0.0.1:3128 ssl backlog=4096;
             http2 on;
             ssl_certificate {dir}/server.pem;
             ssl_certificate_key {dir}/server.key;
             ssl_session_tickets off;
             proxy_ssl_verify on;
             proxy_ssl_trusted_certificate {origin_ca};
             proxy_ssl_server_name on;
             proxy_set_header Authorization 'Bearer {SECRET}';
             location / {{ proxy_pass https://$host; }}"
        )
    } else if entry.load() == Load::Requests {
        "listen 127.0.0.1:3128 backlog=4096; location / { proxy_pass http://$host; }".into()
    } else {
        "listen 127.0.0.1:3128 backlog=4096; resolver 127.0.0.1 ipv6=off; tunnel_pass;".into()
    };
    // Large buffers make downloads faster, and would count against nginx in the memory workloads.
    let buffers = match entry.load() {
        Load::Bulk => "tunnel_buffer_size 256k;",
        Load::TlsBulk => "proxy_buffering off; proxy_buffer_size 128k; proxy_buffers 4 128k;",
        _ => "",
    };
    let origin_port = origin::port(entry.load());
    let text = format!(
        "daemon off;
         master_process off;
         user root;
         pid {dir}/pid;
         error_log {dir}/error.log;
         events {{ worker_connections 15000; }}
         http {{
             access_log {dir}/access.log combined buffer=64k flush=100ms;
             client_body_temp_path {dir}/body;
             proxy_temp_path {dir}/proxy;
             fastcgi_temp_path {dir}/fastcgi;
             scgi_temp_path {dir}/scgi;
             uwsgi_temp_path {dir}/uwsgi;
             keepalive_requests 1000000;
             map_hash_max_size 262144;
             map_hash_bucket_size 256;
             map $host $is_listed {{ hostnames; include {dir}/hosts; }}
             upstream {HOST} {{
                 server 127.0.0.1:{origin_port};
                 keepalive 64;
                 keepalive_requests 1000000;
             }}
             server {{
                 if ($is_listed != 1) {{ return 403; }}
                 proxy_http_version 1.1;
                 proxy_set_header Connection '';
                 {buffers}
                 {server}
             }}
         }}\n"
    );
    PeerConfig { command: &["nginx", "-e", "stderr", "-c"], text, host_suffix: " 1;" }
}

pub fn haproxy(folder: &Path) -> PeerConfig {
    let dir = folder.display();
    haproxy_with(&format!(
        "mode http
         option httplog
         http-request deny unless {{ req.hdr(host),field(1,:),lower -f {dir}/hosts }}
         http-reuse always
         server origin 127.0.0.1:80"
    ))
}

pub fn relay() -> PeerConfig {
    haproxy_with(
        "mode tcp
         option tcplog
         option splice-request
         option splice-response
         server origin 127.0.0.1:443",
    )
}

fn haproxy_with(settings: &str) -> PeerConfig {
    let text = format!(
        "global
           nbthread 1
           maxconn 5500
           tune.pipesize 1048576
           log stdout format raw local0
         listen proxy
           bind 127.0.0.1:3128
           log global
           timeout connect 10s
           timeout client 10m
           timeout server 10m
           {settings}\n"
    );
    PeerConfig { command: &["haproxy", "-db", "-f"], text, host_suffix: "" }
}

pub fn squid(folder: &Path) -> PeerConfig {
    let dir = folder.display();
    let text = format!(
        "http_port 127.0.0.1:3128
         acl listed dstdomain -n \"{dir}/hosts\"
         http_access allow listed
         http_access deny all
         cache deny all
         cache_mem 0 MB
         access_log stdio:{dir}/access.log
         buffered_logs on
         cache_log {dir}/cache.log
         pid_filename none
         pinger_enable off
         netdb_filename none
         visible_hostname proxy.test
         dns_nameservers 127.0.0.1
         max_filedescriptors 16000\n"
    );
    PeerConfig { command: &["squid", "-N", "-f"], text, host_suffix: "" }
}

pub fn tinyproxy(folder: &Path) -> PeerConfig {
    let dir = folder.display();
    let text = format!(
        "Listen 127.0.0.1
         Port 3128
         MaxClients 6000
         Timeout 600
         LogFile \"{dir}/access.log\"
         LogLevel Connect
         Filter \"{dir}/hosts\"
         FilterDefaultDeny Yes\n"
    );
    PeerConfig { command: &["tinyproxy", "-d", "-c"], text, host_suffix: "" }
}
