//! Deserializes another tool's YAML into structs, and keeps the position of every value.
//!
//! `yaml_serde` fills the structs from a `Value`, but `policy::yaml` parses the text, for two
//! reasons. `yaml_serde` has no positions for the values that it accepts, and warnings need them.
//! It also resolves an alias to the wrong value once an anchor's name is used twice, which would
//! give one service another's allowlist.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use yaml_serde::Value;

use crate::policy::yaml::{self, Node};
use crate::policy::{Position, Problem, Source};

/// The key that merges other mappings into a mapping.
const MERGE_KEY: &str = "<<";

/// A value of the document. Every struct field and list item must be wrapped in one. A value of the
/// wrong type is not an error until `Document::get` asks for it.
pub struct Located<T> {
    /// The index into `Document::nodes`.
    index: usize,
    value: Option<T>,
}

/// The positions of a document's values.
#[derive(Default)]
pub struct Document {
    nodes: Vec<NodeInfo>,
}

struct NodeInfo {
    position: Position,
    /// The position of the value's key, or of the value itself if it has no key.
    key_position: Position,
    /// What is wrong with the keys, if the value is a mapping.
    error: Option<Problem>,
}

/// The entries of a mapping by name, each with its key and its value.
type Entries<'n> = BTreeMap<&'n str, (&'n Node, &'n Node)>;

impl<'de, T: DeserializeOwned> Deserialize<'de> for Located<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (index, value) = <(usize, Value)>::deserialize(deserializer)?;
        Ok(Self { index, value: yaml_serde::from_value(value).ok() })
    }
}

impl Document {
    /// Parses the source, and returns its positions and its root value.
    pub fn parse<T: DeserializeOwned>(source: &Source) -> Result<(Self, Located<T>), Problem> {
        let root = yaml::parse(source, 0)?;
        let mut document = Self::default();
        let value = document.add(&root, root.position);
        let value = yaml_serde::from_value(value).map_err(|it| root.problem(it.to_string()))?;
        Ok((document, value))
    }

    /// Returns the value, or an error that says what was `expected` at its position.
    pub fn get<'v, T>(&self, located: &'v Located<T>, expected: &str) -> Result<&'v T, Problem> {
        let node = &self.nodes[located.index];
        if let Some(error) = &node.error {
            return Err(error.position.problem(&error.message));
        }
        located.value.as_ref().ok_or_else(|| node.position.problem(format!("expected {expected}")))
    }

    pub fn position<T>(&self, located: &Located<T>) -> Position {
        self.nodes[located.index].position
    }

    pub fn key_position<T>(&self, located: &Located<T>) -> Position {
        self.nodes[located.index].key_position
    }

    /// Records a node, and converts it to the pair `[index, value]` that `Located` reads. Every
    /// scalar stays a string, so that `name: 007` keeps its spelling.
    fn add(&mut self, node: &Node, key_position: Position) -> Value {
        let index = self.nodes.len();
        self.nodes.push(NodeInfo { position: node.position, key_position, error: None });
        let value = match &node.value {
            yaml::Value::Null => Value::Null,
            yaml::Value::Text(text) => text.trim().into(),
            yaml::Value::List(items) => {
                items.iter().map(|item| self.add(item, item.position)).collect()
            }
            yaml::Value::Map(_) => match merged_entries(node) {
                Ok(entries) => self.add_entries(entries),
                Err(error) => {
                    self.nodes[index].error = Some(error);
                    Value::Null
                }
            },
        };
        Value::Sequence(vec![index.into(), value])
    }

    fn add_entries(&mut self, entries: Entries<'_>) -> Value {
        let mut mapping = yaml_serde::Mapping::new();
        for (name, (key, value)) in entries {
            // A key without a value is not wrapped, so that an `Option` field reads it as `None`.
            let value = if is_null(value) { Value::Null } else { self.add(value, key.position) };
            mapping.insert(name.into(), value);
        }
        Value::Mapping(mapping)
    }
}

/// Returns a mapping's entries with `<<` applied. The mapping's own values win over merged ones,
/// and earlier merged mappings win over later ones.
fn merged_entries(mapping: &Node) -> Result<Entries<'_>, Problem> {
    let mut entries = Entries::new();
    for (key, value) in mapping.entries("keys and values")? {
        if entries.insert(key.text("a key")?, (key, value)).is_some() {
            return Err(key.problem("this key appears twice: remove one"));
        }
    }
    let Some((_, merged)) = entries.remove(MERGE_KEY) else { return Ok(entries) };
    let others = match &merged.value {
        yaml::Value::List(mappings) => mappings,
        _ => std::slice::from_ref(merged),
    };
    for other in others {
        for (name, entry) in merged_entries(other)? {
            if entries.get(name).is_none_or(|(_, value)| is_null(value)) {
                entries.insert(name, entry);
            }
        }
    }
    Ok(entries)
}

fn is_null(node: &Node) -> bool {
    matches!(node.value, yaml::Value::Null)
}
