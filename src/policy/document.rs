//! The policy format: reads each file's YAML into one document, and gathers every problem.

mod inspection;
mod rule;

pub use inspection::parse_method;
use ipnet::IpNet;
use rule::Effect;
use strum::VariantArray;

use super::finding::{Position, Problem, Source};
use super::inspection::SecretSource;
use super::limits::{Limits, Quota, parse_count};
use super::pattern::parse_range;
use super::rule::Rule;
use super::test_cases::{TestRequest, parse_test_request};
use super::yaml::{Node, Value};
use super::{DEFAULT_PROFILE, Mode, yaml};

const MAX_PROFILE_NAME_LEN: usize = 63;

/// What all the files of a policy say, joined but not yet cross-checked.
#[derive(Default)]
pub struct Document {
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub profiles: Vec<ProfileEntry>,
    pub tests: Vec<TestEntry>,
    pub secrets: Vec<(At<String>, SecretSource)>,
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

pub struct ProfileEntry {
    pub name: At<String>,
    pub extends: Vec<At<String>>,
    pub clients: Vec<At<IpNet>>,
    pub mode: Mode,
    pub mode_at: Option<Position>,
    pub limits: Limits,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
}

pub struct TestEntry {
    pub profile: At<String>,
    pub allow: Vec<At<TestRequest>>,
    pub deny: Vec<At<TestRequest>>,
}

/// A value, and where it is written.
pub struct At<T> {
    pub value: T,
    pub position: Position,
}

impl ProfileEntry {
    pub fn named(name: At<String>) -> Self {
        let (extends, clients, mode_at, limits, allow, deny) = Default::default();
        Self { name, extends, clients, mode: Mode::Enforce, mode_at, limits, allow, deny }
    }
}

impl Document {
    pub fn read(sources: &[Source]) -> Self {
        Self::read_from(sources, 0)
    }

    /// Reads the sources from the `first` on.
    pub fn read_from(sources: &[Source], first: usize) -> Self {
        let mut document = Self::default();
        for (file, source) in sources.iter().enumerate().skip(first) {
            let result = yaml::parse(source, file).and_then(|root| document.read_file(&root));
            document.keep(result);
        }
        document
    }

    fn read_file(&mut self, root: &Node) -> Result<(), Problem> {
        if matches!(root.value, Value::Null) {
            return Err(root.problem("the file is empty: to deny everything, write `allow: []`"));
        }
        let [version, allow, deny, profiles, secrets, tests] =
            self.fields(root, ["version", "allow", "deny", "profiles", "secrets", "tests"])?;
        if let Some(version) = version
            && version.text("a version number")? != "1"
        {
            return Err(version.problem("this sandgate reads only `version: 1`: upgrade it"));
        }
        let allow = self.each(allow, |this, node| this.rule(node, Effect::Allow));
        self.allow.extend(allow);
        let deny = self.each(deny, |this, node| this.rule(node, Effect::Deny));
        self.deny.extend(deny);
        let tests = self.each(tests, Self::test);
        self.tests.extend(tests);
        let secrets = secrets.map(|node| node.entries("secrets by name, such as `llm:`"));
        for (name, body) in secrets.transpose()?.unwrap_or_default() {
            let secret = self.secret(name, body);
            let secret = self.keep(secret);
            self.secrets.extend(secret);
        }
        let profiles = profiles.map(|node| node.entries("profiles by name, such as `build:`"));
        for (name, body) in profiles.transpose()?.unwrap_or_default() {
            let profile = self.profile(name, body);
            let profile = self.keep(profile);
            self.profiles.extend(profile);
        }
        Ok(())
    }

    fn profile(&mut self, name: &Node, body: &Node) -> Result<ProfileEntry, Problem> {
        let name = profile_name(name)?;
        let [extends, clients, mode, limits, allow, deny] =
            self.fields(body, ["extends", "clients", "mode", "limits", "allow", "deny"])?;
        let limits = limits.map(|node| self.limits(node)).transpose();
        let mode_at = mode.map(|node| node.position);
        let mode = mode.and_then(|node| self.keep(one_of(node, Mode::VARIANTS)));
        Ok(ProfileEntry {
            name,
            extends: self.each(extends, |_, node| profile_name(node)),
            clients: self.each(clients, |_, node| parsed(node, "an address range", parse_range)),
            mode: mode.unwrap_or(Mode::Enforce),
            mode_at,
            limits: self.keep(limits).flatten().unwrap_or_default(),
            allow: self.each(allow, |this, node| this.rule(node, Effect::Allow)),
            deny: self.each(deny, |this, node| this.rule(node, Effect::Deny)),
        })
    }

    fn limits(&mut self, node: &Node) -> Result<Limits, Problem> {
        let [connections, rate, upload] = self.fields(node, ["connections", "rate", "upload"])?;
        Ok(Limits {
            connections: self.optional(connections, "a number", parse_count),
            rate: self.optional(rate, "a rate, such as 100/s", Quota::of_requests),
            upload: self.optional(upload, "a quota, such as 1GiB/h", Quota::of_bytes),
        })
    }

    fn test(&mut self, node: &Node) -> Result<TestEntry, Problem> {
        let [profile, allow, deny] = self.fields(node, ["profile", "allow", "deny"])?;
        let profile = match profile {
            Some(name) => profile_name(name)?,
            None => At { value: DEFAULT_PROFILE.into(), position: node.position },
        };
        let mut targets = |list| self.each(list, |_, n| parsed(n, "a host", parse_test_request));
        Ok(TestEntry { profile, allow: targets(allow), deny: targets(deny) })
    }

    /// The values of the known keys, in their order. Any other key, or one seen twice, is an error.
    fn fields<'n, const N: usize>(
        &mut self,
        node: &'n Node,
        known: [&str; N],
    ) -> Result<[Option<&'n Node>; N], Problem> {
        let mut values = [None; N];
        for (key, value) in node.entries(&format!("keys such as `{}:`", known[1]))? {
            let name = key.text("a key")?;
            let message = match known.iter().position(|&known| known == name) {
                Some(place) if values[place].replace(value).is_none() => continue,
                Some(_) => format!("`{name}` appears twice: join the two into one"),
                None => unknown_key(name, &known),
            };
            self.errors.push(key.problem(message));
        }
        Ok(values)
    }

    /// Reads each item of a list, and carries on past those that are wrong.
    fn each<T>(
        &mut self,
        list: Option<&Node>,
        mut read: impl FnMut(&mut Self, &Node) -> Result<T, Problem>,
    ) -> Vec<T> {
        let items = list.and_then(|list| self.keep(list.list())).unwrap_or_default();
        let values = items.iter().filter_map(|item| {
            let value = read(self, item);
            self.keep(value)
        });
        values.collect()
    }

    fn optional<T>(
        &mut self,
        node: Option<&Node>,
        expected: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        Some(self.keep(parsed(node?, expected, parse))?.value)
    }

    fn keep<T>(&mut self, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.errors.push(problem)).ok()
    }
}

fn parsed<T>(
    node: &Node,
    expected: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<At<T>, Problem> {
    let text = node.text(expected)?;
    match parse(text) {
        Ok(value) => Ok(At { value, position: node.position }),
        // A pasted URL can hold a password or a token, and this message goes to the log.
        Err(why) if text.contains(['@', '?']) => Err(node.problem(why)),
        Err(why) => Err(node.problem(format!("`{}`: {why}", text.escape_debug()))),
    }
}

fn one_of<T: Copy + ToString>(node: &Node, words: &[T]) -> Result<T, Problem> {
    let choices = format!("one of {}", listed(words));
    let find = |text: &str| words.iter().find(|word| word.to_string() == text).copied();
    Ok(parsed(node, &choices, |text| find(text).ok_or(format!("expected {choices}")))?.value)
}

/// Profile names go into metric labels, reason phrases and flags, so they stay plain.
pub fn is_profile_name(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && (1..=MAX_PROFILE_NAME_LEN).contains(&name.len())
}

fn profile_name(node: &Node) -> Result<At<String>, Problem> {
    parsed(node, "a profile's name", |name| {
        if is_profile_name(name) {
            Ok(name.to_owned())
        } else {
            Err(format!(
                "a profile's name is 1 to {MAX_PROFILE_NAME_LEN} letters, digits, `-`, `_` or `.`"
            ))
        }
    })
}

fn unknown_key(key: &str, known: &[&str]) -> String {
    let shown = key.escape_debug();
    if let Some(meant) = closest(key, known.iter().copied()) {
        format!("unknown key `{shown}`: did you mean `{meant}`?")
    } else {
        format!("unknown key `{shown}`: expected one of {}", listed(known))
    }
}

/// The candidate that `typed` is most likely a slip for.
pub fn closest<'a>(typed: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let scored = candidates.map(|word| (strsim::jaro_winkler(&typed, word), word));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1)
}

fn listed(words: &[impl ToString]) -> String {
    words.iter().map(|word| format!("`{}`", word.to_string())).collect::<Vec<_>>().join(", ")
}
