//! The sandbox's name server. It answers from the policy alone, so no query carries data out.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hickory_proto::rr::RecordType;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::DatagramReceiver;
use crate::gate::stand_ins::is_stand_in;
use crate::gate::{Caller, Entrance, Gate};
use crate::model::{Flaw, Name, Via};
use crate::wire::dns::{Answer, Query, Subject};

const STREAM_TIMEOUT: Duration = Duration::from_secs(10);
/// Questions of different types for one name, this close together, are one look-up.
const LOOKUP_WINDOW: Duration = Duration::from_secs(2);
const MAX_OPEN_LOOKUPS: usize = 1024;

pub struct NameServer {
    gate: Arc<Gate>,

    lookups: Mutex<HashMap<(Arc<str>, Name), Lookups>>,
}

/// The recent look-ups of one name. There are as many as the type that was asked most.
struct Lookups {
    since: Instant,
    /// Questions for A, AAAA, HTTPS and all other types.
    asked: [u32; 4],
}

impl NameServer {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self { gate, lookups: Mutex::default() }
    }

    pub async fn serve_datagrams(&self, entrance: &Entrance, mut receiver: DatagramReceiver) {
        while let Some(query) = receiver.next().await {
            let Some(peer) = query.sender else { continue };
            let caller = self.gate.welcome(entrance, peer);
            if let Some(response) = self.respond(&caller, &query.payload).await {
                receiver.reply(&query, &response);
            }
        }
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
        let mut bulletin = self.gate.bulletin_for(Some(caller.sandbox()));
        tokio::select! {
            biased;
            () = serve_all => {}
            () = bulletin.until_draining() => {}
        }
    }

    async fn respond(&self, caller: &Arc<Caller>, packet: &[u8]) -> Option<Vec<u8>> {
        let Some(query) = Query::parse(packet) else {
            self.gate.malformed(caller, Via::Dns, Flaw::Question).await;
            return None;
        };
        let answer = match query.subject() {
            // Programs look up their own peers all the time.
            _ if query.reversed().is_some_and(|ip| ip.is_loopback() || is_stand_in(ip)) => {
                Answer::NoSuchName
            }
            Subject::Name(name) => {
                let is_repeat = !caller.is_probe() && self.is_repeat(caller, &name, query.kind());
                match self.gate.inquire(caller.clone(), &name, is_repeat).await {
                    true => Answer::Address(caller.stand_in_for(&name)),
                    false => Answer::NoSuchName,
                }
            }
            Subject::Loopback => Answer::Loopback,
            Subject::NoHost => {
                self.gate.malformed(caller, Via::Dns, Flaw::Question).await;
                Answer::NoSuchName
            }
        };
        query.respond(&answer)
    }

    /// Whether the question belongs to a look-up that another type has begun.
    fn is_repeat(&self, caller: &Caller, name: &Name, kind: RecordType) -> bool {
        let (mut open, now) = (self.lookups.lock(), Instant::now());
        if open.len() >= MAX_OPEN_LOOKUPS {
            // At worst, a look-up that is under way is recorded twice.
            open.clear();
        }
        let fresh = || Lookups { since: now, asked: [0; 4] };
        let lookups = open.entry((caller.sandbox().id.clone(), name.clone())).or_insert_with(fresh);
        if now.duration_since(lookups.since) > LOOKUP_WINDOW {
            *lookups = fresh();
        }
        let most = lookups.asked.into_iter().max().unwrap_or(0);
        let kinds = [RecordType::A, RecordType::AAAA, RecordType::HTTPS];
        let asked = &mut lookups.asked[kinds.iter().position(|&known| known == kind).unwrap_or(3)];
        *asked += 1;
        *asked <= most
    }
}
