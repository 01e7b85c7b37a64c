//! Installs, reads and deletes one nftables table, and subscribes to the packets that it logs.
//!
//! `sandbox_ruleset` and `gateway` define the tables.

mod link_set;
mod rule;

use std::io;

pub use link_set::LinkSet;
use link_set::PacketCounts;
use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, Nla};
use netlink_packet_netfilter::nflog::{ConfigCmd, ConfigMode, ConfigNla, ULogMessage};
pub use netlink_packet_netfilter::nftables::InetHookNumber as HookPoint;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, ExpressionAttribute, Hook, ListAttribute, NfTablesMessage,
    RuleAttribute, RuleMessage, SetElementList, SetElementMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
pub use rule::{Rate, Rule};
use socket2::Socket;

use super::IoContext;
use super::netlink::{Batch, Netlink};
use super::socket_factory::{SocketFactory, SocketKind, set_queue_size};

/// This covers the IP and UDP headers, and little of the payload.
const LOGGED_LEN: u32 = 68;

/// A table of the `inet` family, which sees both IPv4 and IPv6.
pub struct Table {
    pub name: &'static str,
    pub sets: Vec<LinkSet>,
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

/// A table as the kernel lists it, without the handles and the counters' values, which vary.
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
        changes.extend(
            table.sets.iter().zip(1..).map(|(set, id)| {
                (NfTablesMessage::NewSet(set.message(table.name, id)), NLM_F_CREATE)
            }),
        );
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
        Ok(Some(TableContents(objects.into_iter().filter_map(without_variable_parts).collect())))
    }

    /// Returns the number that the kernel gave the table when it was last installed.
    pub fn handle(&self, table: &str) -> Option<u64> {
        let request = in_inet_family(NfTablesMessage::GetTable(table_message(table)));
        let reply = self.0.get(request).ok()?.pop()?;
        let NetfilterMessageInner::NfTables(NfTablesMessage::NewTable(table)) = reply.inner else {
            return None;
        };
        table.attributes.into_iter().find_map(|attribute| match attribute {
            TableAttribute::Handle(handle) => Some(handle),
            _ => None,
        })
    }

    /// Returns each link's name and packet count, from a set that `Rule::count_by_link` fills.
    pub fn packet_counts(&self, table: &str, set: LinkSet) -> io::Result<Vec<(Vec<u8>, u64)>> {
        let attributes =
            vec![SetElementList::Table(table.into()), SetElementList::Set(set.name.into())];
        let request = NfTablesMessage::GetSetElement(SetElementMessage { attributes });
        let messages = self.0.dump::<PacketCounts>(in_inet_family(request))?;
        Ok(messages.into_iter().flat_map(|counts| counts.0).collect())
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

/// Returns a socket that receives each packet that a rule logs to `group`, without batching. A
/// report takes about 1 KiB of `queue_size`. The kernel gives a group to one socket at a time.
pub fn subscribe_to_log(
    socket_factory: &dyn SocketFactory,
    group: u16,
    queue_size: usize,
) -> io::Result<Socket> {
    let settings = vec![
        ConfigNla::Cmd(ConfigCmd::Bind),
        ConfigNla::Mode(ConfigMode::new_packet(LOGGED_LEN)),
        ConfigNla::QThresh(1),
    ];
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, group);
    let Nftables(netlink) = Nftables::of(socket_factory)?;
    let request = NetfilterMessage::new(header, ULogMessage::Config(settings));
    netlink.change(request, 0).context("subscribe to the packet log")?;
    let socket = netlink.into_socket();
    set_queue_size(&socket, queue_size);
    Ok(socket)
}

fn without_variable_parts(message: NetfilterMessage) -> Option<NfTablesMessage> {
    let NetfilterMessageInner::NfTables(mut object) = message.inner else { return None };
    // Empty attributes are padding, which the kernel puts before a handle on some machines.
    match &mut object {
        NfTablesMessage::NewTable(table) => table.attributes.retain(|attribute| {
            !matches!(attribute, TableAttribute::Handle(_)) && attribute.value_len() > 0
        }),
        NfTablesMessage::NewChain(chain) => chain.attributes.retain(|attribute| {
            !matches!(attribute, ChainAttribute::Handle(_)) && attribute.value_len() > 0
        }),
        NfTablesMessage::NewRule(rule) => rule.attributes.retain_mut(|attribute| match attribute {
            RuleAttribute::Expressions(expressions) => {
                expressions.iter_mut().for_each(remove_counter_values);
                true
            }
            _ => matches!(attribute, RuleAttribute::Chain(_)),
        }),
        _ => {}
    }
    Some(object)
}

fn remove_counter_values(expression: &mut ListAttribute<ExpressionAttribute>) {
    let name = ExpressionAttribute::Name(rule::COUNTER.into());
    if let ListAttribute::Element(attributes) = expression
        && attributes.contains(&name)
    {
        *attributes = vec![name];
    }
}

fn table_message(table: &str) -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(table.into())] }
}

fn in_inet_family(message: NfTablesMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0), message)
}
