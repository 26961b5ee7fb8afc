//! Imports point one way, and the framework knows no strategy of another crate.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The segments of a path such as `crate::run::Run`.
type Segments = Vec<String>;

fn folder(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn source_files(folder: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(folder).into_iter().map(|entry| entry.unwrap().into_path());
    entries.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The file without its comments, whose links may point anywhere.
fn code_of(file: &Path) -> String {
    let text = std::fs::read_to_string(file).unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// Reads a path, or a tree of them as in `a::{b, c::d}`, off the front of `text`.
fn read_paths(text: &mut &str) -> Vec<Segments> {
    *text = text.trim_start();
    if let Some(rest) = text.strip_prefix('{') {
        *text = rest;
        let mut paths = Vec::new();
        loop {
            paths.extend(read_paths(text));
            let (separator, rest) = text[text.find([',', '}']).unwrap()..].split_at(1);
            *text = rest;
            if separator == "}" {
                return paths;
            }
        }
    }
    let end = text.find(|next: char| !next.is_alphanumeric() && next != '_').unwrap_or(text.len());
    let (name, rest) = text.split_at(end);
    *text = rest;
    let Some(rest) = text.strip_prefix("::") else { return vec![vec![name.to_owned()]] };
    *text = rest;
    read_paths(text).into_iter().map(|tail| [vec![name.to_owned()], tail].concat()).collect()
}

/// The paths that follow each `prefix` in `code`.
fn paths_after(prefix: &str, code: &str) -> Vec<Segments> {
    let starts = code.match_indices(prefix).filter(|(at, _)| !code[..*at].ends_with("::"));
    starts.flat_map(|(at, _)| read_paths(&mut &code[at + prefix.len()..])).collect()
}

fn module_of(file: &Path, root: &Path) -> Segments {
    let relative = file.strip_prefix(root).unwrap().with_extension("");
    let segments = relative.iter().map(|segment| segment.to_str().unwrap().to_owned());
    segments.filter(|segment| segment != "mod" && segment != "lib").collect()
}

/// What a file of `module` refers to in its own crate, as paths from the crate's root.
fn imports_of(code: &str, module: &Segments) -> Vec<Segments> {
    let mut imports = paths_after("crate::", code);
    for path in paths_after("super::", code) {
        let levels = 1 + path.iter().take_while(|segment| *segment == "super").count();
        imports
            .push([&module[..module.len().saturating_sub(levels)], &path[levels - 1..]].concat());
    }
    imports
}

/// For each child of the module `parent`, the other children that it imports.
fn imports_among_children(root: &Path, parent: &[&str]) -> BTreeMap<String, BTreeSet<String>> {
    let folder = root.join(parent.join("/"));
    let parent_file = folder.join(if parent.is_empty() { "lib.rs" } else { "mod.rs" });
    let mut reexports = paths_after(" use ", &code_of(&parent_file));
    // A comma at the end of a list names nothing.
    reexports.retain(|path| path.last().is_some_and(|name| !name.is_empty()));
    let child_in = |path: &Segments| {
        let name = path.get(parent.len())?;
        let is_inside = path[..parent.len()] == *parent;
        let reexport = reexports.iter().find(|reexport| reexport.last() == Some(name));
        is_inside.then(|| reexport.map_or(name, |reexport| &reexport[0]).clone())
    };
    let mut graph = BTreeMap::<String, BTreeSet<String>>::new();
    // An op's tests call it through its layer.
    for file in source_files(&folder).into_iter().filter(|file| !file.ends_with("tests.rs")) {
        let module = module_of(&file, root);
        let Some(child) = module.get(parent.len()) else { continue };
        let imports = imports_of(&code_of(&file), &module);
        let others = imports.iter().filter_map(child_in).filter(|other| other != child);
        graph.entry(child.clone()).or_default().extend(others);
    }
    graph
}

/// What is left once all modules are gone that import none of the others.
fn in_circles(mut graph: BTreeMap<String, BTreeSet<String>>) -> BTreeMap<String, BTreeSet<String>> {
    loop {
        let modules: BTreeSet<_> = graph.keys().cloned().collect();
        graph.retain(|_, imports| {
            imports.retain(|other| modules.contains(other));
            !imports.is_empty()
        });
        if graph.len() == modules.len() {
            return graph;
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let framework = imports_among_children(&folder("framework/src"), &[]);
    assert!(framework["trainer"].contains("strategy") && framework["strategy"].contains("error"));
    let trainer = imports_among_children(&folder("framework/src"), &["trainer"]);
    assert!(trainer["loops"].contains("session") && trainer["session"].contains("config"));
    let nn = imports_among_children(&folder("framework/nn/src"), &[]);
    assert!(nn["autograd"].contains("ops") && nn["ops"].contains("backend"));
    let models = imports_among_children(&folder("framework/models/src"), &[]);
    assert!(models["language_model"].contains("decoder"));
    let in_nn = |parent| imports_among_children(&folder("framework/nn/src"), &[parent]);
    assert!(in_nn("ops")["linear"].contains("matmul"));
    let rooms = ["runtime", "ops", "layers"].map(in_nn);
    for graph in [framework, trainer, nn, models].into_iter().chain(rooms) {
        assert_eq!(in_circles(graph), BTreeMap::new());
    }
}

#[test]
fn the_framework_names_no_strategy_of_another_crate() {
    for file in source_files(&folder("framework")) {
        let text = std::fs::read_to_string(&file).unwrap();
        for name in ["data_parallel", "DataParallel", "local_sgd", "LocalSgd", "\"ipu\"", "Ipu::"] {
            assert!(!text.contains(name), "{file:?} names {name}");
        }
    }
}
