//! What the pool does unasked: it restores sandboxes, probes them again, and lets them go.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout, timeout_at};

use super::store::{Record, Store};
use super::{SandboxManager, Seat, State};
use crate::control::{blocking, memory};
use crate::telemetry::{SandboxResult, Time};

/// How often namespaces are looked for. Nothing tells us when one loses its owner.
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
const CONCURRENT_CHECKS: usize = 4;

impl SandboxManager {
    /// Takes up the saved registrations. Addresses count at once, and namespaces after `check_all`.
    pub fn restore(&self) -> Result<(), String> {
        let Some(store) = &self.store else { return Ok(()) };
        let (records, is_same_boot) = store.load()?;
        for Record { registration, cookie } in records {
            let is_original = |seat: &Seat| {
                is_same_boot
                    && seat
                        .namespace
                        .as_ref()
                        .is_none_or(|now| cookie.is_some() && now.cookie == cookie)
            };
            match Seat::open(registration.clone()) {
                _ if registration.has_expired(SystemTime::now()) => {
                    self.record(&registration, SandboxResult::Expired, None);
                }
                Ok(seat) if is_original(&seat) && self.claim(&seat).is_ok() => {}
                other => self.record(&registration, SandboxResult::Gone, other.err().as_deref()),
            }
        }
        Ok(())
    }

    /// Probes each attached namespace, and tries to attach each that is not.
    pub async fn check_all(&self) {
        let ids: Vec<_> = self.seats.lock().keys().cloned().collect();
        stream::iter(ids).for_each_concurrent(CONCURRENT_CHECKS, |id| self.check(id)).await;
    }

    /// Runs until the drain. A policy is in force before any of this probes it.
    pub async fn keep(self: Arc<Self>, interval: Duration) {
        let mut watcher = self.gate().watch();
        tokio::select! {
            biased;
            () = watcher.until_draining() => {}
            () = self.sweep() => {}
            () = self.check_after_changes(interval) => {}
        }
    }

    async fn check_after_changes(&self, interval: Duration) {
        let (mut watcher, mut checked) = (self.gate().watch(), self.gate().policy());
        loop {
            let due = Instant::now() + interval;
            while Arc::ptr_eq(&checked, &self.gate().policy())
                && timeout_at(due, watcher.changed()).await.is_ok()
            {}
            checked = self.gate().policy();
            self.check_all().await;
        }
    }

    async fn check(&self, id: Arc<str>) {
        let _turn = self.turn(&id).await;
        let Some(mut seat) = self.seat(&id) else { return };
        let outcome = match seat.state.clone() {
            State::Active(None) => return,
            State::Active(Some(attachment)) => match self.probe(&seat, &attachment).await {
                Ok(()) => return,
                Err(why) => {
                    attachment.detach().await;
                    Err(why)
                }
            },
            State::Attaching => self.activate(&mut seat).await,
            State::CutOff(_) => {
                seat.sandbox = seat.sandbox.restarted();
                self.activate(&mut seat).await
            }
        };
        let Err(why) = outcome else {
            return self.record(&seat.registration, SandboxResult::Registered, None);
        };
        if !matches!(seat.state, State::CutOff(_)) {
            self.record(&seat.registration, SandboxResult::CutOff, Some(&why));
        }
        self.store_seat(&Seat { state: State::CutOff(why), ..seat });
    }

    async fn sweep(self: &Arc<Self>) {
        // Without those that `restore` left out.
        let _ = self.save().await;
        let mut peak = 0;
        loop {
            let seats: Vec<_> = self.seats.lock().values().cloned().collect();
            if seats.len() * 2 < peak {
                peak = 0;
                memory::release().await;
            }
            peak = peak.max(seats.len());
            let is_stale = self.store.as_ref().is_some_and(Store::is_stale);
            if seats.is_empty() && !is_stale {
                self.has_changed.notified().await;
                continue;
            }
            let now = SystemTime::now();
            let expiries = seats.iter().filter_map(|seat| seat.registration.expires);
            let waits = expiries.filter_map(|Time(end)| end.duration_since(now).ok());
            let pause = waits.fold(SWEEP_INTERVAL, Duration::min);
            let ended = blocking(move || {
                seats.into_iter().filter(|seat| seat.ending().is_some()).collect::<Vec<_>>()
            });
            for seat in ended.await {
                tokio::spawn(self.clone().retire(seat.registration.id));
            }
            if is_stale {
                let _ = self.save().await;
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// In a task of its own, since its turn may be long in coming.
    async fn retire(self: Arc<Self>, id: Arc<str>) {
        let Ok(_turn) = timeout(SWEEP_INTERVAL, self.turn(&id)).await else { return };
        if let Some(seat) = self.seat(&id)
            && let Some(why) = seat.ending()
        {
            // A failed write is tried again by the sweep.
            let _ = self.unseat(&seat, why).await;
        }
    }
}

impl Seat {
    fn ending(&self) -> Option<SandboxResult> {
        if self.registration.has_expired(SystemTime::now()) {
            Some(SandboxResult::Expired)
        } else {
            self.namespace.as_ref()?.is_orphaned().then_some(SandboxResult::Gone)
        }
    }
}
