//! Imports run one way. In each library they run down the list of modules in `lib.rs`, and the
//! modules of any one folder form no circle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// For each module, the modules of its own folder that it imports. Each is a path without `.rs`.
type Imports = BTreeMap<PathBuf, BTreeSet<PathBuf>>;

/// A file's text without its tests and comments.
fn code(file: &Path) -> String {
    let text = std::fs::read_to_string(file).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// The paths in `code` that begin with `crate::` or `super::`, one for each entry of a `{…}`.
fn paths(code: &str) -> Vec<String> {
    let pattern = regex_lite::Regex::new(r"\b((?:crate|super)::[\w:]*)(?:\{([^}]*)\})?").unwrap();
    let expand = |found: regex_lite::Captures| {
        let list = found.get(2).map_or("", |it| it.as_str());
        Vec::from_iter(list.split(',').map(|entry| format!("{}{}", &found[1], entry.trim())))
    };
    pattern.captures_iter(code).flat_map(expand).collect()
}

/// Adds the imports of each file below `folder`, in the crate whose root is in `root`.
fn find_imports(root: &Path, folder: &Path, imports: &mut Imports) {
    for file in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if file.is_dir() {
            find_imports(root, &file, imports);
        }
        let module = match file.file_name().unwrap().to_str().unwrap().strip_suffix(".rs") {
            None | Some("lib" | "main" | "tests" | "loom_tests") => continue,
            Some("mod") => folder.to_owned(),
            Some(name) => folder.join(name),
        };
        for path in paths(&code(&file)) {
            let mut target = module.clone();
            for name in path.split("::") {
                match name {
                    "crate" => target = root.to_owned(),
                    "super" => _ = target.pop(),
                    name => target.push(name),
                }
            }
            // The two paths part in one folder, and the import counts between its two modules.
            let shared = module.iter().zip(&target).take_while(|(a, b)| a == b).count();
            let [from, to] =
                [&module, &target].map(|it| PathBuf::from_iter(it.iter().take(shared + 1)));
            if from != to && from.parent() == to.parent() {
                imports.entry(from).or_default().insert(to);
            }
        }
    }
}

/// The folder of each crate's root, with the crate's imports.
fn crates() -> Vec<(PathBuf, Imports)> {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR"));
    let members = repository.join("crates").read_dir().unwrap();
    let mut roots = Vec::from_iter(members.map(|entry| entry.unwrap().path().join("src")));
    roots.extend(["src", "src/cli", "benches/suite", "fuzz/src"].map(|it| repository.join(it)));
    let with_imports = |root: PathBuf| {
        let mut imports = Imports::new();
        find_imports(&root, &root, &mut imports);
        // The command line is a crate of its own within the library's folder.
        let cli = root.join("cli");
        imports.retain(|module, _| !module.starts_with(&cli));
        (root, imports)
    };
    roots.into_iter().map(with_imports).collect()
}

#[test]
fn imports_run_down_the_list_in_each_library() {
    let (mut upwards, mut count) = (Vec::new(), 0);
    for (root, imports) in crates().iter().filter(|it| it.0.join("lib.rs").exists()) {
        let list = code(&root.join("lib.rs"));
        let modules = Vec::from_iter(list.lines().filter_map(|line| {
            let name = line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';')?;
            Some(root.join(name))
        }));
        for (place, module) in modules.iter().enumerate() {
            for import in imports.get(module).into_iter().flatten() {
                count += 1;
                if !modules[place..].contains(import) {
                    upwards.push(format!("{} imports {}", module.display(), import.display()));
                }
            }
        }
    }
    assert!(upwards.is_empty(), "{upwards:#?}");
    assert!(count > 200, "only {count} imports were found");
}

#[test]
fn the_modules_of_a_folder_form_no_circle() {
    let imports = Imports::from_iter(crates().into_iter().flat_map(|it| it.1));
    let reaches_itself = |start: &&PathBuf| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![*start]);
        while let Some(module) = next.pop() {
            next.extend(imports.get(module).into_iter().flatten().filter(|it| seen.insert(*it)));
        }
        seen.contains(start)
    };
    let circle = Vec::from_iter(imports.keys().filter(reaches_itself));
    assert!(circle.is_empty(), "these modules are in circles: {circle:#?}");
    assert!(imports.len() > 200, "only {} modules were found", imports.len());
}
