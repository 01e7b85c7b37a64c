//! Limits on CPU, memory and processes, from cgroups of either version or from `setrlimit`.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use super::{Finding, Grade};

pub struct Limit {
    controller: &'static str,
    /// The setting's file in cgroups v2, and in v1.
    files: [&'static str; 2],
    resource: Resource,
    /// Anything above is how the kernel or systemd says "no limit".
    most: u64,
}

pub const CPU: Limit = Limit {
    controller: "cpu",
    files: ["cpu.max", "cpu.cfs_quota_us"],
    resource: Resource::Cpu,
    most: 1 << 40,
};
pub const MEMORY: Limit = Limit {
    controller: "memory",
    files: ["memory.max", "memory.limit_in_bytes"],
    resource: Resource::As,
    most: 1 << 50,
};
pub const PROCESSES: Limit = Limit {
    controller: "pids",
    files: ["pids.max", "pids.max"],
    resource: Resource::Nproc,
    most: 4096,
};

impl Limit {
    pub fn check(&self, root: &Path) -> Finding {
        let by_cgroup = self.in_cgroups(root);
        // Only a hard limit binds, and root is exempt from the one on processes.
        let is_exempt = self.resource == Resource::Nproc && rustix::process::getuid().is_root();
        match getrlimit(self.resource).maximum.filter(|&limit| limit <= self.most && !is_exempt) {
            Some(limit) if by_cgroup.0 != Grade::Pass => {
                (Grade::Pass, format!("the hard {:?} rlimit is {limit}", self.resource))
            }
            _ => by_cgroup,
        }
    }

    fn in_cgroups(&self, root: &Path) -> Finding {
        let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let mut finding = (
            Grade::Unknown,
            format!("no {} cgroup is visible, and no rlimit is set", self.controller),
        );
        for (controllers, group) in
            memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
        {
            let file = match controllers {
                "" => self.files[0],
                named if named.split(',').any(|name| name == self.controller) => self.files[1],
                _ => continue,
            };
            // A limit on any group above counts, and a container sees its own as the top.
            for group in Path::new(group.trim_start_matches('/')).ancestors() {
                let path = root.join("sys/fs/cgroup").join(controllers).join(group).join(file);
                let Ok(setting) = fs::read_to_string(path) else { continue };
                let evidence = format!("{file} is {}", setting.trim());
                match setting.split_whitespace().next().map(str::parse::<u64>) {
                    Some(Ok(limit)) if limit <= self.most => return (Grade::Pass, evidence),
                    _ => finding = (Grade::Fail, evidence),
                }
            }
        }
        finding
    }
}

#[cfg(test)]
pub(super) mod tests {
    use strum::VariantArray;

    use super::*;

    /// A folder that stands in for `/`.
    pub fn root_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files.iter().map(|(path, text)| (root.path().join(path), text)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn limits_are_read_from_both_versions_of_cgroups() {
        for (limit, membership, file, set, unset) in [
            (CPU, "0::/pod/box", "pod/cpu.max", "50000 100000", "max 100000"),
            (CPU, "3:cpu,cpuacct:/docker/a", "cpu,cpuacct/cpu.cfs_quota_us", "50000", "-1"),
            (MEMORY, "0::/", "memory.max", "1073741824", "max"),
            (
                MEMORY,
                "4:memory:/a",
                "memory/a/memory.limit_in_bytes",
                "1073741824",
                "9223372036854771712",
            ),
            (PROCESSES, "0::/a", "a/pids.max", "256", "38000"),
        ] {
            let grade = |file: &str, setting| {
                let root = root_with(&[
                    ("proc/self/cgroup", membership),
                    (&format!("sys/fs/cgroup/{file}"), setting),
                ]);
                limit.in_cgroups(root.path()).0
            };
            assert_eq!(
                [grade(file, set), grade(file, unset), grade("other", set)],
                Grade::VARIANTS,
                "{file}"
            );
        }
    }
}
