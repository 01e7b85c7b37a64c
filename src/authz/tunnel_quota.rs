//! Lets the requests inside a tunnel use what the tunnel has already been charged for.
//!
//! Opening a tunnel takes one `connections` slot and counts once against `rate`. If the tunnel turns
//! out to carry HTTP, each request is authorized separately. Without this file, a client that sends
//! one request through one tunnel would be charged twice.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::meter::TrafficMeter;
use super::quota::QuotaGuard;

/// Owns a tunnel's slot, its count against `rate` and its meter.
pub(super) struct TunnelQuota {
    pub meter: Arc<TrafficMeter>,
    _slot: Option<Slot>,
    is_slot_free: AtomicBool,
    is_request_prepaid: AtomicBool,
    has_requests: AtomicBool,
}

/// One of the slots that the profile's `connections` limit allows.
pub(super) enum Slot {
    Own {
        _guard: QuotaGuard,
    },
    /// A tunnel's own slot, once it lends that slot to its requests.
    Shared(Arc<TunnelQuota>),
    /// The slot goes back to the tunnel when this is dropped.
    Borrowed(Arc<TunnelQuota>),
}

impl TunnelQuota {
    pub fn new(slot: Option<Slot>, meter: Arc<TrafficMeter>) -> Arc<Self> {
        Arc::new(Self {
            meter,
            _slot: slot,
            is_slot_free: AtomicBool::new(true),
            is_request_prepaid: AtomicBool::new(true),
            has_requests: AtomicBool::new(false),
        })
    }

    /// Returns `None` while another request has the slot, which can happen in HTTP/2.
    pub fn lend_slot(self: &Arc<Self>) -> Option<Slot> {
        self.is_slot_free.swap(false, Relaxed).then(|| Slot::Borrowed(self.clone()))
    }

    pub fn note_request(&self) {
        self.has_requests.store(true, Relaxed);
    }

    pub fn has_requests(&self) -> bool {
        self.has_requests.load(Relaxed)
    }

    /// Returns true for the first request only. Later ones count against `rate` themselves.
    pub fn take_prepaid_request(&self) -> bool {
        self.is_request_prepaid.swap(false, Relaxed)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Self::Borrowed(tunnel) = self {
            tunnel.is_slot_free.store(true, Relaxed);
        }
    }
}
