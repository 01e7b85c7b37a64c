//! Simulates a kernel that lacks a feature, by making a system call fail.

use std::collections::BTreeMap;

use rustix::io::Errno;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Makes a system call fail with EPERM, in this thread and in every process that it starts. Only
/// calls that match all of `arguments`, given as index and value, are affected.
pub fn block_syscall(number: i64, arguments: &[(u8, u32)]) {
    let equals = |&(index, value): &(u8, u32)| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value.into())
            .unwrap()
    };
    // A rule needs at least one condition. With no rule, the filter matches every call.
    let rule = SeccompRule::new(arguments.iter().map(equals).collect()).ok();
    let rules = BTreeMap::from([(number, Vec::from_iter(rule))]);
    let refuse = SeccompAction::Errno(Errno::PERM.raw_os_error() as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, architecture).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}
