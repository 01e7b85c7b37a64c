//! Records the UDP datagrams that a sandbox tried to send.
//!
//! The sandbox's firewall has already dropped them, and reports each one on an NFLOG socket.

use std::sync::Arc;

use super::udp::DatagramReceiver;
use crate::authz::{Attempt, Gate, ListenerId};
use crate::model::Via;
use crate::wire::packet_log;

pub async fn record(gate: &Arc<Gate>, listener_id: &ListenerId, mut log: DatagramReceiver) {
    let mut expected = 0;
    while let Some(datagram) = log.next().await {
        for dropped in packet_log::reports(&datagram.payload) {
            gate.audit.count_lost(dropped.sequence.wrapping_sub(expected).into());
            expected = dropped.sequence.wrapping_add(1);
            let caller = gate.identify(listener_id, dropped.source);
            let target = caller.target_at(dropped.destination);
            gate.deny_datagram(Attempt::new(caller, Via::Transparent, target)).await;
        }
    }
}
