//! What the name server remembers about each sandbox that has sent a query in the last seconds.
//!
//! Each sandbox has its own entry, so its queries neither evict nor search another's.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::lookups::{Lookups, SEARCH_TIMEOUT};
use crate::authz::Sandbox;
use crate::inbound::rate_limit::RateLimit;

const MAX_CLIENTS: usize = 16_384;
const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Clients {
    /// The key is the `Sandbox`'s address in memory, because an id can pass to a new sandbox.
    table: Mutex<HashMap<usize, Client>>,
    has_clients: Notify,
}

pub struct Client {
    pub rate_limit: RateLimit,
    pub lookups: Lookups,
    /// This keeps the key from being reused.
    _sandbox: Weak<Sandbox>,
}

impl Clients {
    /// If the table is full, a new sandbox gets an entry for this call only. Its queries are then
    /// still answered, and each refused one is a denial at once.
    pub fn with<T>(&self, sandbox: &Arc<Sandbox>, work: impl FnOnce(&mut Client) -> T) -> T {
        let new = || Client {
            rate_limit: RateLimit::new(Instant::now()),
            lookups: Lookups::default(),
            _sandbox: Arc::downgrade(sandbox),
        };
        let (mut table, key) = (self.table.lock(), Arc::as_ptr(sandbox).addr());
        if table.is_empty() {
            self.has_clients.notify_one();
        } else if table.len() >= MAX_CLIENTS && !table.contains_key(&key) {
            return work(&mut new());
        }
        work(table.entry(key).or_insert_with(new))
    }

    /// Records pending denials as they become due, and forgets idle sandboxes. It never returns.
    pub async fn sweep_periodically(&self) {
        loop {
            match self.sweep(Instant::now()) {
                Some(next) => sleep_until(next).await,
                None => self.has_clients.notified().await,
            }
        }
    }

    pub fn deny_all_pending(&self) {
        self.table.lock().values_mut().for_each(|client| client.lookups.deny_all());
    }

    /// Returns the time of the next sweep, or `None` if the table is empty.
    fn sweep(&self, now: Instant) -> Option<Instant> {
        // A denial that is added after this sweep is not due before then.
        let mut next = now + SEARCH_TIMEOUT;
        let mut table = self.table.lock();
        table.retain(|_, client| {
            next = client.lookups.expire(now).map_or(next, |due| due.min(next));
            !(client.lookups.is_empty() && client.rate_limit.is_full(now))
        });
        let len = table.len();
        table.shrink_to(2 * len);
        (len > 0).then(|| next.max(now + MIN_SWEEP_INTERVAL))
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::RecordType;

    use super::*;
    use crate::model::{Host, Name};

    fn name(number: usize) -> Name {
        match format!("n{number}.test").parse() {
            Ok(Host::Name(name)) => name,
            other => panic!("{other:?}"),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_flood_of_names_or_sandboxes_evicts_a_lookup_and_the_table_empties_afterwards() {
        let clients = Clients::default();
        let sandbox = || Sandbox::new("same-id".into(), None);
        let is_repeat = |sandbox: &Arc<Sandbox>, number, kind| {
            clients.with(sandbox, |client| client.lookups.note(&name(number), kind))
        };
        let (quiet, noisy) = (sandbox(), sandbox());
        assert!(!is_repeat(&quiet, 0, RecordType::A));
        for number in 0..MAX_CLIENTS + 100 {
            assert!(!is_repeat(&noisy, number, RecordType::AAAA));
            assert!(!is_repeat(&sandbox(), 0, RecordType::AAAA));
        }
        assert_eq!(clients.table.lock().len(), MAX_CLIENTS);
        assert!(is_repeat(&quiet, 0, RecordType::AAAA));
        assert_eq!(clients.sweep(Instant::now() + Duration::from_secs(3)), None);
    }
}
