//! The sandboxes that a pool manager has registered, by their namespace or their address.

mod attachment;
mod maintenance;
mod registration;
mod store;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use attachment::Attachment;
use parking_lot::Mutex;
pub use registration::{Place, Registration};
use serde::Serialize;
use store::Store;
use tokio::sync::{Mutex as AsyncMutex, Notify, OwnedMutexGuard};

use super::blocking;
use super::proxy::SharedState;
use super::selftest::SelfTester;
use super::state_dir::StateDir;
use crate::authz::{Gate, Sandbox};
use crate::netns::Namespace;
use crate::policy::Policy;
use crate::telemetry::{Event, SandboxResult, console};

pub struct SandboxManager {
    host: SharedState,
    tester: SelfTester,
    store: Option<Store>,
    seats: Mutex<BTreeMap<Arc<str>, Seat>>,
    /// One change at a time for each id, while those for other ids go on.
    turns: Mutex<HashMap<Arc<str>, Weak<AsyncMutex<()>>>>,
    has_changed: Notify,
}

#[derive(Clone)]
struct Seat {
    registration: Registration,
    sandbox: Arc<Sandbox>,
    namespace: Option<Arc<Namespace>>,
    state: State,
}

#[derive(Clone)]
enum State {
    Attaching,
    /// An address has no attachment.
    Active(Option<Attachment>),
    CutOff(String),
}

/// A sandbox as the admin API shows it.
#[derive(Serialize)]
pub struct Entry {
    #[serde(flatten)]
    registration: Registration,
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    proxy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

pub enum Objection {
    Unfit(String),
    /// Another sandbox has that place.
    Taken(String),
    Unsaved(String),
}

impl SandboxManager {
    pub fn new(host: SharedState, tester: SelfTester, state: Option<&StateDir>) -> Arc<Self> {
        let (seats, turns, has_changed) = Default::default();
        Arc::new(Self { host, tester, store: state.map(Store::new), seats, turns, has_changed })
    }

    pub fn list(&self) -> Vec<Entry> {
        let policy = self.gate().policy();
        self.seats.lock().values().map(|seat| seat.entry(&policy)).collect()
    }

    pub fn get(&self, id: &str) -> Option<Entry> {
        self.seats.lock().get(id).map(|seat| seat.entry(&self.gate().policy()))
    }

    /// Counts the sandboxes again after a policy change, and warns of those that have lost their
    /// profile.
    pub fn policy_changed(&self) -> Vec<String> {
        self.change(|_| None);
        let (policy, mut stranded) = (self.gate().policy(), BTreeMap::<_, Vec<_>>::new());
        for seat in self.seats.lock().values().filter(|seat| seat.lacks_profile(&policy)) {
            let Registration { id, profile, .. } = &seat.registration;
            stranded.entry(profile.clone()).or_default().push(id.clone());
        }
        stranded.iter().map(|(profile, ids)| missing_profile_warning(profile, ids)).collect()
    }

    /// Registers a sandbox, or replaces the one with its id. Also says whether it is new.
    pub async fn put(&self, registration: Registration) -> Result<(Entry, bool), Objection> {
        let _turn = self.turn(&registration.id).await;
        let is_new = self.seat(&registration.id).is_none();
        let outcome = self.seat_down(registration.clone()).await;
        if let Err(Objection::Unfit(why) | Objection::Taken(why) | Objection::Unsaved(why)) =
            &outcome
        {
            self.record(&registration, SandboxResult::Refused, Some(why));
        }
        Ok((outcome?.entry(&self.gate().policy()), is_new))
    }

    /// Says whether there was such a sandbox. It is cut off even if that cannot be saved.
    pub async fn remove(&self, id: &Arc<str>) -> Result<bool, Objection> {
        let _turn = self.turn(id).await;
        let Some(seat) = self.seat(id) else { return Ok(false) };
        self.unseat(&seat, SandboxResult::Removed).await.map(|()| true)
    }

    async fn seat_down(&self, registration: Registration) -> Result<Seat, Objection> {
        self.gate().policy().require_profile(&registration.profile).map_err(Objection::Unfit)?;
        let seat = blocking(move || {
            let seat = Seat::open(registration)?;
            let checked = seat.namespace.as_deref().map(Namespace::require_no_way_out);
            checked.transpose().map(|_| seat).map_err(|error| error.to_string())
        });
        let mut seat = seat.await.map_err(Objection::Unfit)?;
        if let Some(old) = self.seat(&seat.registration.id).filter(|old| old.is_renewed_by(&seat)) {
            let renewed = Seat { sandbox: old.sandbox, state: old.state, ..seat };
            self.store_seat(&renewed);
            return self.save().await.map(|()| renewed);
        }

        // The new holder of an address comes first, so that it is never an ordinary client.
        if let Some(old) = self.claim(&seat)? {
            self.release(&old).await;
            self.record(&old.registration, SandboxResult::Removed, None);
        }
        let activated = self.activate(&mut seat).await.map_err(Objection::Unfit);
        if let Err(objection) = activated.and(self.save().await) {
            self.release(&seat).await;
            let _ = self.forget(&seat).await;
            return Err(objection);
        }
        self.record(&seat.registration, SandboxResult::Registered, None);
        Ok(seat)
    }

    /// Takes the seat's id and its place. Returns the seat that had the id.
    fn claim(&self, seat: &Seat) -> Result<Option<Seat>, Objection> {
        let (mut seats, Registration { id, place, .. }) = (self.seats.lock(), &seat.registration);
        let mut others = seats.iter().filter(|(other, _)| *other != id);
        if let Some((holder, _)) = others.find(|(_, other)| other.shares_place_with(seat)) {
            let why = format!("{place} belongs to sandbox {holder}: remove that one first");
            return Err(Objection::Taken(why));
        }
        if let Place::Client(address) = place {
            self.gate().register(*address, seat.sandbox.clone());
        }
        Ok(seats.insert(id.clone(), seat.clone()))
    }

    async fn activate(&self, seat: &mut Seat) -> Result<(), String> {
        let attachment = match &seat.namespace {
            Some(namespace) => Some(self.attach(seat, namespace).await?),
            None => None,
        };
        seat.state = State::Active(attachment);
        self.store_seat(seat);
        Ok(())
    }

    async fn unseat(&self, seat: &Seat, why: SandboxResult) -> Result<(), Objection> {
        self.release(seat).await;
        self.record(&seat.registration, why, None);
        self.forget(seat).await
    }

    /// Cuts the sandbox's connections, and lets go of all that it held.
    async fn release(&self, seat: &Seat) {
        seat.sandbox.end();
        if let Place::Client(address) = seat.registration.place {
            self.gate().unregister(address, &seat.sandbox);
        }
        if let State::Active(Some(attachment)) = &seat.state {
            attachment.detach().await;
        }
    }

    async fn forget(&self, seat: &Seat) -> Result<(), Objection> {
        self.change(|seats| seats.remove(&seat.registration.id));
        self.save().await
    }

    fn seat(&self, id: &str) -> Option<Seat> {
        self.seats.lock().get(id).cloned()
    }

    fn store_seat(&self, seat: &Seat) {
        self.change(|seats| seats.insert(seat.registration.id.clone(), seat.clone()));
    }

    fn change(&self, edit: impl FnOnce(&mut BTreeMap<Arc<str>, Seat>) -> Option<Seat>) {
        let mut seats = self.seats.lock();
        edit(&mut seats);
        let cut_off = seats.values().filter(|seat| matches!(seat.state, State::CutOff(_))).count();
        let policy = self.gate().policy();
        let stranded = seats.values().filter(|seat| seat.lacks_profile(&policy)).count();
        self.gate().metrics.set_sandboxes(seats.len() - cut_off - stranded, cut_off, stranded);
        self.has_changed.notify_one();
    }

    async fn save(&self) -> Result<(), Objection> {
        let Some(store) = &self.store else { return Ok(()) };
        let records = || self.seats.lock().values().map(Seat::record).collect();
        store.save(records).await.map_err(Objection::Unsaved)
    }

    async fn turn(&self, id: &Arc<str>) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(id).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(id.clone(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    fn record(&self, registration: &Registration, result: SandboxResult, error: Option<&str>) {
        if let (SandboxResult::CutOff, Some(why)) = (result, error) {
            console::warn(format_args!("sandbox {} is cut off: {why}", registration.id));
        }
        self.gate().audit.record(Event::Sandbox(registration.change(result, error)));
    }

    fn gate(&self) -> &Arc<Gate> {
        &self.host.context.gate
    }
}

pub fn missing_profile_warning(profile: &str, sandboxes: &[Arc<str>]) -> String {
    const MAX_NAMED: usize = 5;
    let named = sandboxes[..sandboxes.len().min(MAX_NAMED)].join(", ");
    let rest = match sandboxes.len().saturating_sub(MAX_NAMED) {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    format!(
        "profile {profile} is not in the policy, so every request from {named}{rest} is denied. \
         Restore the profile, or give those sandboxes another"
    )
}

impl Seat {
    /// It may block.
    fn open(registration: Registration) -> Result<Self, String> {
        let namespace = match &registration.place {
            Place::Netns(path) => Some(Arc::new(Namespace::open(path)?)),
            Place::Client(_) => None,
        };
        let sandbox = Sandbox::new(registration.id.clone(), Some(registration.profile.clone()));
        Ok(Self { registration, sandbox, namespace, state: State::Attaching })
    }

    fn shares_place_with(&self, other: &Self) -> bool {
        match (&self.namespace, &other.namespace) {
            (Some(ours), Some(theirs)) => ours.is_same(theirs),
            _ => self.registration.place == other.registration.place,
        }
    }

    fn is_renewed_by(&self, new: &Self) -> bool {
        matches!(self.state, State::Active(_))
            && self.registration.profile == new.registration.profile
            && self.shares_place_with(new)
    }

    fn lacks_profile(&self, policy: &Policy) -> bool {
        !matches!(self.state, State::CutOff(_))
            && policy.profile_named(&self.registration.profile).is_none()
    }

    fn entry(&self, policy: &Policy) -> Entry {
        let (state, proxy, error) = match &self.state {
            State::Attaching => ("attaching", None, None),
            State::Active(attachment) if self.lacks_profile(policy) => {
                let why = format!("profile {} is not in the policy", self.registration.profile);
                ("unknown_profile", attachment.as_ref().map(Attachment::url), Some(why))
            }
            State::Active(attachment) => ("active", attachment.as_ref().map(Attachment::url), None),
            State::CutOff(why) => ("cut_off", None, Some(why.clone())),
        };
        Entry { registration: self.registration.clone(), state, proxy, error }
    }

    fn record(&self) -> store::Record {
        let cookie = self.namespace.as_ref().and_then(|namespace| namespace.cookie);
        store::Record { registration: self.registration.clone(), cookie }
    }
}
