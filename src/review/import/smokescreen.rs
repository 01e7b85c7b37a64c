//! A Smokescreen ACL. It tries a service's own list, then the global deny list, then the global
//! allow list, and then the service's action.

use std::collections::HashSet;

use super::{Report, allowable, carve, left_out, pattern};
use crate::model::{Address, Scope};
use crate::policy::yaml::{Node, Value};
use crate::policy::{
    DEFAULT_PROFILE, NameScope, Pattern, Position, Problem, Source, is_profile_name, yaml,
};
use crate::review::draft::{Draft, DraftLine, DraftProfile};

const SHARED_PROFILE: &str = "global-allow";

struct Service {
    profile: String,
    is_observing: bool,
    own: Vec<Pattern>,
    position: Position,
}

pub fn convert(source: &Source, report: &mut Report) -> Result<Draft, Problem> {
    let root = yaml::parse(source, 0)?;
    let known = ["version", "services", "default", "global_allow_list", "global_deny_list"];
    let [version, listed, default, global_allow, global_deny] = report.fields(&root, known)?;
    if version.map(|node| node.text("a version")).transpose()? != Some("v1") {
        return Err(version.unwrap_or(&root).problem("a Smokescreen ACL has `version: v1`"));
    }
    let listed = listed.ok_or_else(|| root.problem("a Smokescreen ACL has a `services` list"))?;
    let denied = report.entries(global_deny, Ok)?;
    let mut shared = report.entries(global_allow, openable)?;
    shared.retain(|allowed| !denied.iter().any(|denied| denied.includes(allowed)));

    let mut taken = HashSet::from([DEFAULT_PROFILE, SHARED_PROFILE].map(String::from));
    let mut names = HashSet::new();
    let mut services = Vec::new();
    if let Some(node) = default {
        services.push(report.service(node, |_, _| Ok(DEFAULT_PROFILE.into()))?);
    }
    for node in items(Some(listed))? {
        services.push(report.service(node, |report, name| {
            let name = name.ok_or_else(|| node.problem("the service needs a `name`"))?;
            if !names.insert(name.text("a name")?.to_owned()) {
                return Err(name.problem("a service of this name is defined already"));
            }
            report.profile_for(name, &mut taken)
        })?);
    }
    report.warnings.push(listed.problem(
        "Smokescreen's entries cover every port, and it knows a service by its certificate. Here \
         a rule opens ports 80 and 443, and a sandbox gets its profile by a token, the admin API \
         or `clients`",
    ));

    let is_overridden = |denied: &&Pattern| {
        services
            .iter()
            .flat_map(|service| &service.own)
            .any(|own| denied.includes(own) || own.includes(denied))
    };
    let (overridden, absolute): (Vec<_>, Vec<_>) = denied.iter().partition(is_overridden);
    let mut profiles: Vec<_> =
        services.iter().map(|service| service.draft(&shared, &overridden, report)).collect();
    if !shared.is_empty() {
        let allow = shared.iter().map(DraftLine::host).collect();
        profiles.insert(
            0,
            DraftProfile { name: SHARED_PROFILE.into(), allow, ..DraftProfile::default() },
        );
    }
    let heading = vec!["Imported from a Smokescreen ACL: one profile for each service.".into()];
    Ok(Draft { heading, deny: absolute.into_iter().map(DraftLine::host).collect(), profiles })
}

impl Service {
    /// `overridden` are the global deny entries that some service's own list beats.
    fn draft(
        &self,
        shared: &[Pattern],
        overridden: &[&Pattern],
        report: &mut Report,
    ) -> DraftProfile {
        let mut deny = Vec::new();
        for &denied in
            overridden.iter().filter(|denied| !self.own.iter().any(|own| own.includes(denied)))
        {
            let spared: Vec<_> = (self.own.iter().filter(|own| denied.includes(own)))
                .filter_map(|own| if let Pattern::Names(names) = own { Some(names) } else { None })
                .collect();
            let holds_something_back =
                self.is_observing || shared.iter().any(|wide| wide.includes(denied));
            match denied {
                _ if spared.is_empty() => deny.push(DraftLine::host(denied)),
                Pattern::Names(names) if holds_something_back => {
                    let rules = carve::below_except(&names.labels, &spared);
                    report.warnings.push(self.position.problem(format!(
                        "here deny wins, so `{denied}` less this service's own entries is spelled \
                         out in {} rules: narrow the global lists to be rid of them",
                        rules.len()
                    )));
                    deny.push(DraftLine::Comment(format!(
                        "{denied}, less the names that are allowed above:"
                    )));
                    deny.extend(rules.into_iter().map(DraftLine::host));
                }
                _ => {}
            }
        }
        DraftProfile {
            name: self.profile.clone(),
            extends: (!shared.is_empty()).then(|| SHARED_PROFILE.into()),
            is_observing: self.is_observing,
            allow: self.own.iter().map(DraftLine::host).collect(),
            deny,
        }
    }
}

impl Report {
    fn service(
        &mut self,
        node: &Node,
        profile_for: impl FnOnce(&mut Self, Option<&Node>) -> Result<String, Problem>,
    ) -> Result<Service, Problem> {
        let [name, _project, action, allowed] =
            self.fields(node, ["name", "project", "action", "allowed_domains"])?;
        let is_observing = match action.map(|action| action.text("an action")).transpose()? {
            Some("enforce") => false,
            Some("report" | "open") => true,
            _ => {
                return Err(action
                    .unwrap_or(node)
                    .problem("`action` is `enforce`, `report` or `open`"));
            }
        };
        let (profile, own) = (profile_for(self, name)?, self.entries(allowed, openable)?);
        Ok(Service { profile, is_observing, own, position: node.position })
    }

    fn profile_for(&mut self, name: &Node, taken: &mut HashSet<String>) -> Result<String, Problem> {
        let wanted = name.text("a name")?;
        let plain = |symbol: char| if is_profile_name(&symbol.to_string()) { symbol } else { '-' };
        let stem: String = wanted.chars().map(plain).take(56).collect();
        let mut spellings =
            [wanted.into(), stem.clone()].into_iter().chain((2..).map(|n| format!("{stem}-{n}")));
        let profile = spellings
            .find(|name| is_profile_name(name) && taken.insert(name.clone()))
            .unwrap_or_default();
        if profile != wanted {
            self.warnings.push(
                name.problem(format!("no profile can have this name, so it becomes `{profile}`")),
            );
        }
        Ok(profile)
    }

    fn entries(
        &mut self,
        list: Option<&Node>,
        vet: fn(Pattern) -> Result<Pattern, &'static str>,
    ) -> Result<Vec<Pattern>, Problem> {
        let (mut patterns, mut seen) = (Vec::new(), HashSet::new());
        for node in items(list)? {
            let entry = node.text("a domain")?;
            let (host, reach) = entry
                .strip_prefix("*.")
                .map_or((entry, NameScope::Itself), |rest| (rest, NameScope::Below));
            if host.is_empty() || host.contains('*') {
                self.errors
                    .push(node.problem("Smokescreen takes a name, with at most a `*.` in front"));
                continue;
            }
            match pattern(host, reach).and_then(vet) {
                Ok(pattern) => patterns.extend(seen.insert(pattern.to_string()).then_some(pattern)),
                Err(why) => self.warnings.push(node.problem(left_out(entry, why))),
            }
        }
        Ok(patterns)
    }

    /// The values of the known keys, with those that `<<` merges in behind a map's own.
    fn fields<'n, const N: usize>(
        &mut self,
        node: &'n Node,
        known: [&str; N],
    ) -> Result<[Option<&'n Node>; N], Problem> {
        let (mut values, mut merged, mut seen) = ([None; N], Vec::new(), HashSet::new());
        for (key, value) in node.entries("the keys of a Smokescreen ACL")? {
            let name = key.text("a key")?;
            match known.iter().position(|&known| known == name) {
                _ if !seen.insert(name) => return Err(key.problem("this key appears twice")),
                Some(place) => {
                    values[place] = Some(value).filter(|node| !matches!(node.value, Value::Null))
                }
                None if name == "<<" => {
                    merged.extend(items(Some(value)).unwrap_or(std::slice::from_ref(value)))
                }
                None => self
                    .warnings
                    .push(key.problem(left_out(name, "has no counterpart in an import"))),
            }
        }
        for map in merged {
            values
                .iter_mut()
                .zip(self.fields(map, known)?)
                .for_each(|(own, more)| *own = own.or(more));
        }
        Ok(values)
    }
}

/// Smokescreen refuses a non-public address even if it is listed. Here, listing it would open it.
fn openable(pattern: Pattern) -> Result<Pattern, &'static str> {
    match pattern {
        Pattern::Range(range) if Address::new(range.addr()).scope() != Scope::Public => {
            Err("is not public, and Smokescreen's ACL alone does not open it")
        }
        pattern => allowable(pattern),
    }
}

fn items(list: Option<&Node>) -> Result<&[Node], Problem> {
    match list {
        None => Ok(&[]),
        Some(Node { value: Value::List(items), .. }) => Ok(items),
        Some(other) => Err(other.problem("expected a list, with `- ` before each entry")),
    }
}
