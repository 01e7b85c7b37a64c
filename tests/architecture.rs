//! Checks the shape of `src/`: the order of its modules, and that no files import each other in a circle.
#![expect(clippy::unwrap_used, reason = "a source file that cannot be read fails the test")]

use std::collections::{BTreeMap, BTreeSet};

use syn::visit::{self, Visit};
use syn::{Item, UseTree, Visibility};

/// A module or an item, as the segments of its path below `crate`.
type Path = Vec<String>;

/// For each file, the files that define what it uses.
type Graph = BTreeMap<Path, BTreeSet<Path>>;

#[derive(Default)]
struct SourceFile {
    /// The paths in its `use` items and in its code, outside test modules.
    uses: Vec<Path>,
    /// Its `pub use` items, which only give another name to an item and are not dependencies.
    re_exports: Vec<Path>,
}

impl Visit<'_> for SourceFile {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if module.ident == "tests" => {}
            Item::Use(item) if matches!(item.vis, Visibility::Inherited) => {
                flatten(&item.tree, Vec::new(), &mut self.uses);
            }
            Item::Use(item) => flatten(&item.tree, Vec::new(), &mut self.re_exports),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.uses.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

fn flatten(tree: &UseTree, prefix: Path, paths: &mut Vec<Path>) {
    let with = |name: &syn::Ident| [prefix.clone(), vec![name.to_string()]].concat();
    match tree {
        UseTree::Path(path) => flatten(&path.tree, with(&path.ident), paths),
        UseTree::Name(name) if name.ident != "self" => paths.push(with(&name.ident)),
        UseTree::Rename(name) => paths.push(with(&name.ident)),
        UseTree::Name(_) | UseTree::Glob(_) => paths.push(prefix),
        UseTree::Group(group) => {
            group.items.iter().for_each(|tree| flatten(tree, prefix.clone(), paths));
        }
    }
}

struct Sources(BTreeMap<Path, SourceFile>);

impl Sources {
    fn read() -> Self {
        let root = std::path::PathBuf::from("src");
        let files =
            walkdir::WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
        let files = files.filter_map(|file| {
            let module = file.strip_prefix(&root).ok()?.to_str()?.strip_suffix(".rs")?;
            Some((module.to_owned(), std::fs::read_to_string(&file).unwrap()))
        });
        Self::parse(files.filter(|(module, _)| !["lib", "main", "fuzzing"].contains(&&**module)))
    }

    fn parse(files: impl Iterator<Item = (String, String)>) -> Self {
        let files = files.map(|(module, text)| {
            let mut file = SourceFile::default();
            file.visit_file(&syn::parse_file(&text).unwrap());
            (module.split('/').map(String::from).collect::<Path>(), file)
        });
        Self(files.filter(|(module, _)| !module.iter().any(|name| name == "tests")).collect())
    }

    /// The file that defines what `path` means in `module`, or `None` if it is not ours.
    fn definition(&self, module: &[String], path: &[String]) -> Option<Path> {
        let (first, rest) = path.split_first()?;
        let child = [module, std::slice::from_ref(first)].concat();
        let next = match first.as_str() {
            "crate" => Vec::new(),
            "super" => module.split_last()?.1.to_vec(),
            _ if self.0.contains_key(&child) => child,
            _ => {
                let file = self.0.get(module)?;
                let mut imports = file.re_exports.iter().chain(&file.uses);
                let import = imports.find(|it| it.last() == Some(first) && it[0] != *first)?;
                return self.definition(module, &[import, rest].concat());
            }
        };
        self.definition(&next, rest).or(Some(next))
    }

    fn graph(&self) -> Graph {
        let dependencies = |module: &Path, file: &SourceFile| {
            let found = file.uses.iter().filter_map(|path| self.definition(module, path));
            found.filter(|other| other != module && !other.is_empty()).collect()
        };
        self.0.iter().map(|(module, file)| (module.clone(), dependencies(module, file))).collect()
    }
}

/// The shortest circle through each file that is on one.
fn circles(graph: &Graph) -> BTreeSet<String> {
    let circle_through = |start: &Path| {
        let (mut routes, mut seen) =
            (std::collections::VecDeque::from([vec![start]]), BTreeSet::new());
        while let Some(route) = routes.pop_front() {
            for next in graph.get(*route.last()?).into_iter().flatten() {
                if next == start {
                    return Some(
                        route.iter().map(|file| file.join("/")).collect::<Vec<_>>().join(" -> "),
                    );
                } else if seen.insert(next) {
                    routes.push_back([&route[..], &[next]].concat());
                }
            }
        }
        None
    };
    graph.keys().filter_map(circle_through).collect()
}

#[test]
fn each_module_imports_only_from_those_above_it_in_lib_rs() {
    let rows =
        include_str!("../src/lib.rs").lines().filter_map(|line| line.strip_prefix("//! | `"));
    let order: Vec<_> = rows.filter_map(|row| row.split('`').next()).collect();
    let rank = |file: &Path| order.iter().position(|name| *name == file[0]);
    let mut violations = Vec::new();
    for (file, dependencies) in Sources::read().graph() {
        assert!(rank(&file).is_some(), "add `{}` to the table in src/lib.rs", file[0]);
        let later = dependencies.iter().filter(|other| rank(other) > rank(&file));
        violations
            .extend(later.map(|other| format!("{} uses {}", file.join("/"), other.join("/"))));
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let circles = circles(&Sources::read().graph());
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn a_circle_is_found_through_a_re_export() {
    let files = [
        ("a", "mod b; mod c; pub use b::B; pub use c::C;"),
        ("a/b", "use super::C;"),
        ("a/c", "fn f() { crate::a::B::new(); }"),
    ];
    let sources = Sources::parse(files.into_iter().map(|(name, text)| (name.into(), text.into())));
    assert_eq!(Vec::from_iter(circles(&sources.graph())), ["a/b -> a/c", "a/c -> a/b"]);
}
