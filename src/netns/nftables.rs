//! Installs, reads and deletes one nftables table, and subscribes to the packets that it logs.
//!
//! `sandbox_ruleset` and `gateway` define the tables.

mod rule;

use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, Nla};
use netlink_packet_netfilter::nflog::{ConfigCmd, ConfigFlags, ConfigMode, ConfigNla, ULogMessage};
pub use netlink_packet_netfilter::nftables::InetHookNumber as HookPoint;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, NfTablesMessage, RuleAttribute, RuleMessage,
    TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
pub use rule::Rule;
use socket2::Socket;

use super::IoContext;
use super::netlink::{Batch, Netlink};
use super::socket_factory::{SocketFactory, SocketKind};

/// This covers the IP and UDP headers, and little of the payload.
const LOGGED_LEN: u32 = 68;

/// A table of the `inet` family, which sees both IPv4 and IPv6.
pub struct Table {
    pub name: &'static str,
    pub chains: Vec<Chain>,
}

/// A base chain.
pub struct Chain {
    pub name: &'static str,
    /// The chain's type, which is `filter` or `nat`.
    pub kind: &'static str,
    pub hook: HookPoint,
    pub priority: i32,
    /// The default verdict, which is `NF_ACCEPT` or `NF_DROP`.
    pub policy: i32,
    pub rules: Vec<Rule>,
}

/// A table as the kernel lists it, without the handles, which differ at each installation.
#[derive(PartialEq)]
pub struct TableContents(Vec<NfTablesMessage>);

pub struct Nftables(Netlink);

impl Nftables {
    pub fn of(socket_factory: &dyn SocketFactory) -> io::Result<Self> {
        Netlink::open(socket_factory, SocketKind::Netfilter)
            .map(Self)
            .context("open a netfilter netlink socket")
    }

    /// Installs the table in place of any with its name, in one transaction.
    pub fn replace(&self, table: &Table) -> io::Result<()> {
        // The table is created first because deleting one that does not exist is an error.
        let create = || (NfTablesMessage::NewTable(table_message(table.name)), NLM_F_CREATE);
        let mut changes =
            vec![create(), (NfTablesMessage::DeleteTable(table_message(table.name)), 0), create()];
        for chain in &table.chains {
            let hook = vec![Hook::Number(chain.hook.into()), Hook::Priority(chain.priority as u32)];
            let attributes = vec![
                ChainAttribute::Table(table.name.into()),
                ChainAttribute::Name(chain.name.into()),
                ChainAttribute::Hook(hook),
                ChainAttribute::Policy(chain.policy as u32),
                ChainAttribute::Type(chain.kind.into()),
            ];
            changes.push((NfTablesMessage::NewChain(ChainMessage { attributes }), NLM_F_CREATE));
            changes.extend(chain.rules.iter().map(|rule| {
                let attributes = vec![
                    RuleAttribute::Table(table.name.into()),
                    RuleAttribute::Chain(chain.name.into()),
                    RuleAttribute::Expressions(rule.expressions()),
                ];
                (NfTablesMessage::NewRule(RuleMessage { attributes }), NLM_F_CREATE | NLM_F_APPEND)
            }));
        }
        self.commit(changes).context(format_args!("install the nftables table inet {}", table.name))
    }

    pub fn delete(&self, table: &str) -> io::Result<()> {
        self.commit(vec![(NfTablesMessage::DeleteTable(table_message(table)), 0)])
    }

    /// Reads what is installed under the table's name, or returns `None` if nothing is. A chain that
    /// was added shows in the table's count of objects.
    pub fn contents(&self, table: &Table) -> io::Result<Option<TableContents>> {
        let get = |request| self.0.get(in_inet_family(request));
        let mut objects = match get(NfTablesMessage::GetTable(table_message(table.name))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result?,
        };
        for chain in &table.chains {
            let attributes = vec![
                ChainAttribute::Table(table.name.into()),
                ChainAttribute::Name(chain.name.into()),
            ];
            objects.extend(get(NfTablesMessage::GetChain(ChainMessage { attributes }))?);
        }
        let attributes = vec![RuleAttribute::Table(table.name.into())];
        let rules = in_inet_family(NfTablesMessage::GetRule(RuleMessage { attributes }));
        objects.extend(self.0.dump::<NetfilterMessage>(rules)?);
        Ok(Some(TableContents(objects.into_iter().filter_map(without_handles).collect())))
    }

    fn commit(&self, changes: Vec<(NfTablesMessage, u16)>) -> io::Result<()> {
        let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
        let header = || NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, subsystem);
        let mut batch = Batch::default();
        batch.push(NetfilterMessage::new(header(), ControlMessage::BatchBegin), 0);
        for (change, flags) in changes {
            batch.push(in_inet_family(change), NLM_F_ACK | flags);
        }
        batch.push(NetfilterMessage::new(header(), ControlMessage::BatchEnd), 0);
        self.0.send::<NetfilterMessage>(&batch).map(drop)
    }
}

/// Returns a socket that receives each packet that a rule logs to `group`, without batching and
/// with a sequence number. The kernel gives a group to one socket at a time.
pub fn subscribe_to_log(socket_factory: &dyn SocketFactory, group: u16) -> io::Result<Socket> {
    let settings = vec![
        ConfigNla::Cmd(ConfigCmd::Bind),
        ConfigNla::Mode(ConfigMode::new_packet(LOGGED_LEN)),
        ConfigNla::QThresh(1),
        ConfigNla::Flags(ConfigFlags::SEQ),
    ];
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, group);
    let Nftables(netlink) = Nftables::of(socket_factory)?;
    let request = NetfilterMessage::new(header, ULogMessage::Config(settings));
    netlink.change(request, 0).context("subscribe to the packet log")?;
    Ok(netlink.into_socket())
}

fn without_handles(message: NetfilterMessage) -> Option<NfTablesMessage> {
    let NetfilterMessageInner::NfTables(mut object) = message.inner else { return None };
    // Empty attributes are padding, which the kernel puts before a handle on some machines.
    match &mut object {
        NfTablesMessage::NewTable(table) => table.attributes.retain(|attribute| {
            !matches!(attribute, TableAttribute::Handle(_)) && attribute.value_len() > 0
        }),
        NfTablesMessage::NewChain(chain) => chain.attributes.retain(|attribute| {
            !matches!(attribute, ChainAttribute::Handle(_)) && attribute.value_len() > 0
        }),
        NfTablesMessage::NewRule(rule) => rule.attributes.retain(|attribute| {
            matches!(attribute, RuleAttribute::Chain(_) | RuleAttribute::Expressions(_))
        }),
        _ => {}
    }
    Some(object)
}

fn table_message(table: &str) -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(table.into())] }
}

fn in_inet_family(message: NfTablesMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0), message)
}
