//! Looks up the names that the policy has allowed, and caches the answers.
//!
//! Concurrent requests for one name share one lookup. This is the only code in the proxy that sends
//! DNS queries. It follows glibc, and `docs/dns.md` lists where it does not.
//!
//! `system_files` provides the hosts file and `resolv_conf`. `name_servers` chooses whom to ask and
//! for how long, `exchange` asks one question, and `answer` combines the replies.

mod answer;
mod exchange;
mod name_servers;
mod resolv_conf;
mod system_files;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use hickory_proto::rr::{self, RData, RecordType};
use lru::LruCache;
use parking_lot::Mutex;
use prometheus::Histogram;
use tokio::sync::{OnceCell, oneshot};

pub use self::answer::Records;
use self::answer::{Answer, RecordData};
use self::exchange::Reply;
use self::name_servers::{Lookup, NameServers};
use self::system_files::{RESOLV_CONF, SystemConfig, SystemFiles};
use super::fake_ip::FakeIpRange;
use crate::model::{DetailedFailure, Failure, Name, RecordKind};

const MAX_CACHED_NAMES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_CACHED_RECORD_SETS: NonZeroUsize = NonZeroUsize::new(512).unwrap();
const MAX_LOOKUPS_IN_FLIGHT: usize = 256;
/// How long an A answer waits for the AAAA answer. That leaves time to send the query again.
const AAAA_WAIT: Duration = Duration::from_secs(2);
/// After such a wait was in vain, lookups of that name use the short wait for a while.
const SHORT_AAAA_WAIT: Duration = Duration::from_millis(250);
const SHORT_AAAA_WAIT_PERIOD: Duration = Duration::from_secs(60);

pub struct DnsClient {
    /// The servers of `--resolver`, which replace those in `resolv.conf`.
    given_servers: Option<NameServers>,
    files: SystemFiles,
    /// The range of the addresses that sandboxes get in place of the real ones.
    pub(super) fake_ip_range: FakeIpRange,
    addresses: AnswerCache<IpAddr>,
    records: AnswerCache<RData>,
    /// The names whose AAAA query has gone unanswered, each with the files' generation, and when.
    without_aaaa_reply: Mutex<LruCache<(Name, u64), Instant>>,
    /// The lookups in flight, oldest first, each with the id of the sandbox that started it.
    /// Dropping the sender aborts the lookup.
    in_flight: Mutex<Vec<(Arc<str>, oneshot::Sender<()>)>>,
    lookup_count: AtomicUsize,
    duration: Histogram,
}

/// An entry is empty while its lookup is in flight. Its key includes the generation of the system's
/// files, so no answer outlives a change to them.
type AnswerCache<T> = Mutex<LruCache<(Question, u64), Arc<OnceCell<Answer<T>>>>>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Question {
    name: Name,
    types: &'static [RecordType],
    /// This is part of the cache key, so that a patient caller never gets a hurried one's result.
    max_time: Option<Duration>,
}

/// A lookup was ended to make room for another.
struct Aborted;

impl DnsClient {
    /// Uses the given name servers, or those in `resolv.conf` if none are given.
    pub fn new(servers: &[SocketAddr], duration: Histogram) -> io::Result<Self> {
        Ok(Self {
            given_servers: NameServers::given(servers),
            files: SystemFiles::new(servers.is_empty())?,
            fake_ip_range: FakeIpRange::DEFAULT,
            addresses: Mutex::new(LruCache::sparse(MAX_CACHED_NAMES)),
            records: Mutex::new(LruCache::sparse(MAX_CACHED_RECORD_SETS)),
            without_aaaa_reply: Mutex::new(LruCache::sparse(MAX_CACHED_NAMES)),
            in_flight: Mutex::default(),
            lookup_count: AtomicUsize::new(0),
            duration,
        })
    }

    pub fn with_fake_ip_range(self, fake_ip_range: FakeIpRange) -> Self {
        Self { fake_ip_range, ..self }
    }

    /// Returns at least one address, or the reason that there is none. At `max_time`, the lookup
    /// ends with what has arrived.
    pub(super) async fn resolve(
        &self,
        name: &Name,
        sandbox_id: &Arc<str>,
        max_time: Option<Duration>,
    ) -> Result<Arc<[IpAddr]>, DetailedFailure> {
        let config = self.files.current().await;
        let listed = config.listed_addresses(name.as_str());
        // RFC 6761 §6.3 reserves these names for loopback, and keeps them from name servers. Some
        // hosts files list only 127.0.0.1, although a server may listen only on ::1.
        if name.is_localhost() && listed.iter().flat_map(|ips| ips.iter()).all(IpAddr::is_loopback)
        {
            let mut ips: Vec<_> = listed.iter().flat_map(|ips| ips.iter().copied()).collect();
            for ip in [Ipv6Addr::LOCALHOST.into(), IpAddr::from(Ipv4Addr::LOCALHOST)] {
                if !ips.iter().any(|listed| listed.is_ipv6() == ip.is_ipv6()) {
                    ips.push(ip);
                }
            }
            return Ok(ips.into());
        }
        if let Some(ips) = listed {
            return Ok(ips.into());
        }
        let types = &[RecordType::A, RecordType::AAAA];
        let question = Question { name: name.clone(), types, max_time };
        self.cached(&self.addresses, question, &config, sandbox_id).await.result
    }

    /// Returns the records of one type. The hosts file has none, so a name server is always asked.
    pub(super) async fn records(
        &self,
        name: &Name,
        kind: RecordKind,
        sandbox_id: &Arc<str>,
    ) -> Result<Records, DetailedFailure> {
        let types = match kind {
            RecordKind::Srv => &[RecordType::SRV],
            RecordKind::Txt => &[RecordType::TXT],
            RecordKind::Mx => &[RecordType::MX],
        };
        let question = Question { name: name.clone(), types, max_time: None };
        let config = self.files.current().await;
        let answer = self.cached(&self.records, question, &config, sandbox_id).await;
        let ttl = answer.valid_until.saturating_duration_since(Instant::now());
        match answer.result {
            Ok(data) => Ok(Records::Found { data, ttl }),
            Err(failure) => answer.negative.ok_or(failure),
        }
    }

    /// Returns this machine's search domains. We never append them, but its sandboxes are likely to.
    pub(super) fn search_domains(&self) -> Vec<String> {
        let config = self.files.last_known();
        config.resolv_conf.iter().flat_map(|conf| &conf.search_domains).cloned().collect()
    }

    /// Returns the servers in `resolv.conf`, which a sandbox in the same pod asks too.
    pub(super) fn system_servers(&self) -> Vec<IpAddr> {
        let config = self.files.last_known();
        config.resolv_conf.iter().flat_map(|conf| &conf.servers).map(SocketAddr::ip).collect()
    }

    /// Answers a question of any type from the cache, or else from the name servers.
    async fn cached<T: RecordData>(
        &self,
        cache: &AnswerCache<T>,
        question: Question,
        config: &SystemConfig,
        sandbox_id: &Arc<str>,
    ) -> Answer<T> {
        let (key, now) = ((question, config.generation), Instant::now());
        let entry = {
            let mut cache = cache.lock();
            let entry = cache.get_or_insert_mut(key.clone(), Arc::default);
            if entry.get().is_some_and(|answer| answer.valid_until <= now) {
                *entry = Arc::default();
            }
            entry.clone()
        };
        // An aborted lookup is not cached, and another sandbox that waits for it starts its own.
        match entry.get_or_try_init(|| Box::pin(self.look_up(&key.0, config, sandbox_id))).await {
            Ok(answer) => answer.clone(),
            Err(Aborted) => {
                Answer::failed(Failure::DnsTimeout.because("too many lookups were in progress"))
            }
        }
    }

    async fn look_up<T: RecordData>(
        &self,
        question: &Question,
        config: &SystemConfig,
        sandbox_id: &Arc<str>,
    ) -> Result<Answer<T>, Aborted> {
        let _timer = self.duration.start_timer();
        tokio::select! {
            biased;
            _ = self.register_lookup(sandbox_id) => Err(Aborted),
            replies = self.query_servers(question, config) => {
                Ok(replies.map_or_else(Answer::failed, Answer::of))
            }
        }
    }

    /// Returns a future that is ready when this lookup must be aborted.
    ///
    /// When the table is full, the sandbox with the most lookups loses its oldest. One sandbox's
    /// unanswered names therefore never make another sandbox wait.
    fn register_lookup(&self, sandbox_id: &Arc<str>) -> oneshot::Receiver<()> {
        let mut in_flight = self.in_flight.lock();
        in_flight.retain(|(_, abort)| !abort.is_closed());
        if in_flight.len() >= MAX_LOOKUPS_IN_FLIGHT {
            let mut counts = HashMap::<&str, usize>::new();
            in_flight.iter().for_each(|(owner, _)| *counts.entry(owner).or_default() += 1);
            let oldest =
                (0..in_flight.len()).rev().max_by_key(|&index| counts[&*in_flight[index].0]);
            in_flight.remove(oldest.unwrap_or(0));
        }
        let (abort, aborted) = oneshot::channel();
        in_flight.push((sandbox_id.clone(), abort));
        aborted
    }

    async fn query_servers(
        &self,
        question: &Question,
        config: &SystemConfig,
    ) -> Result<Vec<Reply>, DetailedFailure> {
        let Question { name, types, max_time } = question;
        let servers = match &self.given_servers {
            Some(given) => given,
            None => &listed_servers(config)?,
        };
        let key = (name.clone(), config.generation);
        let unanswered_at = self.without_aaaa_reply.lock().peek(&key).copied();
        let is_short_wait = unanswered_at.is_some_and(|at| at.elapsed() < SHORT_AAAA_WAIT_PERIOD);
        let lookup = Lookup {
            // The name is sent as it was judged, and no search domain is ever appended.
            name: rr::Name::from_labels(name.as_str().split('.').map(str::as_bytes))
                .map_err(|_| Failure::DnsError.because("the name is not valid in DNS"))?,
            types,
            max_time: *max_time,
            aaaa_wait: if is_short_wait { SHORT_AAAA_WAIT } else { AAAA_WAIT },
            number: self.lookup_count.fetch_add(1, Ordering::Relaxed),
        };
        let replies = servers.ask(&lookup).await;
        if !is_short_wait && matches!(replies[..], [Reply::Records { .. }, Reply::Silence]) {
            self.without_aaaa_reply.lock().put(key, Instant::now());
        }
        Ok(replies)
    }
}

fn listed_servers(config: &SystemConfig) -> Result<NameServers, DetailedFailure> {
    let unusable = |why: &str| Failure::DnsError.because(format_args!("the proxy's {why}"));
    let conf = config.resolv_conf.as_ref().map_err(|error| unusable(error))?;
    NameServers::listed_in(conf)
        .ok_or_else(|| unusable(&format!("{RESOLV_CONF} has no usable name server")))
}
