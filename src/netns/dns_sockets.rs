//! Gives the self-test's DNS probes a receive queue of their own on the DNS listener's port.
//!
//! Clients can fill the listener's queue, and their queries wait for the first policy, which in
//! turn waits for the probes. So a second socket shares the port (`SO_REUSEPORT`), and the kernel
//! hands it the datagrams that end in a random tag. The tag only picks the queue. The gate does not
//! treat a query as a probe because of it.

use std::io;

use libc::{
    BPF_ALU, BPF_IND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_LEN, BPF_MISC, BPF_RET, BPF_SUB,
};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::AttachReusePortCbpf;
use socket2::Socket;

use super::socket_factory::{SocketFactory, SocketKind};

/// From `<linux/filter.h>`: copies the accumulator to the index register.
const BPF_TAX: u32 = 0;

/// The last bytes of a probe's query.
pub type ProbeTag = [u8; 4];

pub struct DnsSockets {
    pub clients: Socket,
    /// This is `None` on a kernel that cannot steer datagrams, where probes share the other socket.
    pub probes: Option<Socket>,
    pub probe_tag: ProbeTag,
}

impl DnsSockets {
    /// Adds the probes' socket to `clients`, which is a bound UDP socket from `socket_factory`.
    pub fn new(socket_factory: &dyn SocketFactory, clients: Socket) -> Self {
        let mut probe_tag = ProbeTag::default();
        // Sandboxes see outputs of `fastrand` as event ids, and must not be able to predict the tag.
        let probes = aws_lc_rs::rand::fill(&mut probe_tag)
            .ok()
            .and_then(|()| share_port(socket_factory, &clients, probe_tag).ok());
        Self { clients, probes, probe_tag }
    }
}

fn share_port(
    socket_factory: &dyn SocketFactory,
    clients: &Socket,
    tag: ProbeTag,
) -> io::Result<Socket> {
    let address = clients.local_addr()?;
    let probes = socket_factory.socket(SocketKind::Udp { is_v6: address.is_ipv6() })?;
    if address.is_ipv6() {
        probes.set_only_v6(clients.only_v6()?)?;
    }
    // The first socket was bound without this option, so no other program's socket has the port.
    clients.set_reuse_port(true)?;
    probes.set_reuse_port(true)?;
    probes.bind(&address)?;

    // The program compares the datagram's last four bytes with the tag. It returns the index of a
    // socket in the order of binding: 1 for `probes`, and 0 for `clients`.
    let instruction = |code: u32, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let mut program = [
        instruction(BPF_LD | BPF_LEN, 0),
        instruction(BPF_ALU | BPF_SUB | BPF_K, tag.len() as u32),
        instruction(BPF_MISC | BPF_TAX, 0),
        instruction(BPF_LD | BPF_IND, 0),
        libc::sock_filter {
            jf: 1,
            ..instruction(BPF_JMP | BPF_JEQ | BPF_K, u32::from_be_bytes(tag))
        },
        instruction(BPF_RET | BPF_K, 1),
        instruction(BPF_RET | BPF_K, 0),
    ];
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    setsockopt(&probes, AttachReusePortCbpf, &program)?;
    Ok(probes)
}
