//! Checks that the imports between the crate's top-level modules form no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Maps each top-level module to the names that it imports from the crate root.
type ImportGraph = BTreeMap<String, BTreeSet<String>>;

/// Returns the source code at `path`, a file or a directory tree, without its comment lines.
fn read_source(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| read_source(&entry.unwrap().path())).collect();
    }
    let source = fs::read_to_string(path).unwrap();
    source.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// Returns the first name of every `crate::` path in `source`, including those in `crate::{a, b};`.
fn find_imports(source: &str) -> BTreeSet<String> {
    let first_name =
        |path: &str| path.trim().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect();
    let paths = source.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list[..list.find("};").unwrap()].split(',').collect(),
        None => vec![rest],
    });
    paths.map(first_name).collect()
}

/// Returns the modules that are in a cycle or depend on one.
fn find_cyclic_modules(mut graph: ImportGraph) -> Vec<String> {
    // Remove the modules that import no remaining module, until there are none to remove.
    loop {
        let remaining: Vec<_> = graph.keys().cloned().collect();
        graph.retain(|module, imports| imports.iter().any(|name| name != module && remaining.contains(name)));
        if graph.len() == remaining.len() {
            return remaining;
        }
    }
}

#[test]
fn top_level_modules_are_acyclic() {
    let mut graph = ImportGraph::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
        graph.entry(module).or_default().extend(find_imports(&read_source(&path)));
    }
    assert!(graph["rules"].contains("pairwise"), "the imports were not parsed: {graph:?}");
    let cyclic_modules = find_cyclic_modules(graph);
    assert!(cyclic_modules.is_empty(), "these modules are in or depend on a cycle: {cyclic_modules:?}");
}

#[test]
fn cycle_is_detected() {
    let sources = [("a", "use crate::{Error, b};"), ("b", "crate::a::run(crate::c::X);"), ("c", "")];
    let graph = sources.map(|(module, source)| (module.to_owned(), find_imports(source)));
    assert_eq!(find_cyclic_modules(graph.into()), ["a", "b"]);
}
