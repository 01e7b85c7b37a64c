//! The name server for sandboxes. It answers from the policy alone, so no query can carry data out.
//!
//! An allowed name gets a synthetic address, and any other gets NXDOMAIN.

mod lookups;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::rr::RecordType;
use lookups::Lookups;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};

use super::udp::DatagramReceiver;
use crate::authz::fake_ip::is_fake_ip;
use crate::authz::{Caller, DnsVerdict, Gate, ListenerId, SnapshotWatcher};
use crate::model::{Name, RequestError, Via};
use crate::wire::dns::{Answer, Query, QueryName};

const STREAM_TIMEOUT: Duration = Duration::from_secs(10);

pub struct NameServer {
    gate: Arc<Gate>,
    lookups: Mutex<Lookups>,
    has_pending_denial: Notify,
}

impl NameServer {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self { gate, lookups: Mutex::default(), has_pending_denial: Notify::new() }
    }

    /// Records the denials that turn out not to be search-domain attempts, until the drain.
    pub async fn record_pending_denials(&self, mut watcher: SnapshotWatcher) {
        let record = async {
            loop {
                let next = self.lookups.lock().deny_due(Instant::now());
                match next {
                    Some(deadline) => sleep_until(deadline).await,
                    None => self.has_pending_denial.notified().await,
                }
            }
        };
        tokio::select! {
            () = watcher.until_draining() => self.lookups.lock().deny_all(),
            () = record => {}
        }
    }

    pub async fn serve_datagrams(&self, listener_id: &ListenerId, mut receiver: DatagramReceiver) {
        while let Some(query) = receiver.next().await {
            let Some(peer) = query.sender else { continue };
            let caller = self.gate.identify(listener_id, peer);
            if let Some(response) = self.respond(&caller, &query.payload).await {
                receiver.reply(&query, &response);
            }
        }
        // The last queries are read after the drain has begun.
        self.lookups.lock().deny_all();
    }

    pub async fn serve_stream(&self, mut stream: TcpStream, caller: Arc<Caller>) {
        let mut serve_one = async || {
            let mut packet = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut packet).await?;
            let response =
                self.respond(&caller, &packet).await.ok_or(io::ErrorKind::InvalidData)?;
            stream
                .write_all(&[&(response.len() as u16).to_be_bytes(), &response[..]].concat())
                .await
        };
        let serve_all =
            async { while let Ok(Ok(())) = timeout(STREAM_TIMEOUT, serve_one()).await {} };
        let mut watcher = self.gate.watch_sandbox(Some(caller.sandbox()));
        tokio::select! {
            biased;
            () = serve_all => {}
            () = watcher.until_draining() => {}
        }
    }

    async fn respond(&self, caller: &Arc<Caller>, packet: &[u8]) -> Option<Vec<u8>> {
        let Some(query) = Query::parse(packet) else {
            self.gate.deny_malformed(caller, Via::Dns, RequestError::DnsQuery).await;
            return None;
        };
        let answer = match query.name() {
            // Programs often look up the names of their peers, so these queries are not denials.
            _ if query.reverse_address().is_some_and(|ip| ip.is_loopback() || is_fake_ip(ip)) => {
                Answer::NoSuchName
            }
            QueryName::Name(name) => self.answer(caller, &name, query.record_type()).await,
            QueryName::Loopback => Answer::Loopback,
            QueryName::Invalid => {
                self.gate.deny_malformed(caller, Via::Dns, RequestError::DnsQuery).await;
                Answer::NoSuchName
            }
        };
        query.respond(&answer)
    }

    async fn answer(&self, caller: &Arc<Caller>, name: &Name, kind: RecordType) -> Answer {
        let sandbox = &caller.sandbox().id;
        let is_repeat = self.lookups.lock().note(sandbox, name, kind);
        match self.gate.authorize_dns(caller.clone(), name, is_repeat).await {
            DnsVerdict::Exists => return Answer::Address(caller.fake_ip_for(name)),
            DnsVerdict::Refused => {}
            DnsVerdict::MaybeSearch(denial) => {
                self.lookups.lock().classify(sandbox, name, denial);
                self.has_pending_denial.notify_one();
            }
        }
        Answer::NoSuchName
    }
}
