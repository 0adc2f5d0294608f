//! Which crate may depend on which.

use anyhow::{Result, ensure};

use crate::workspace::{Package, items};

/// Each library and what it stands on. It may also use whatever those stand on.
const LAYERS: &[(&str, &[&str])] = &[
    ("gpu-sys", &[]),
    ("gpu-sim", &["gpu-sys"]),
    ("gpu-core", &["gpu-sys"]),
    ("gpu-event", &["gpu-core"]),
    ("gpu-alloc-chain", &["gpu-event"]),
    ("gpu-copy", &["gpu-alloc-chain"]),
    ("gpu-safetensors", &["gpu-copy"]),
    ("gpu-share", &["gpu-alloc-chain"]),
    ("gpu-blocks", &["gpu-copy"]),
    ("gpu-nccl", &["gpu-alloc-chain"]),
    ("gpu-context", &["gpu-alloc-chain", "gpu-copy", "gpu-nccl"]),
    ("gpu-capi", &["gpu-safetensors", "gpu-share"]),
    ("gpu-preload", &["gpu-copy"]),
    ("gpu-run-embed", &[]),
    ("gpu-run", &["gpu-preload", "gpu-run-embed"]),
    ("xtask", &[]),
];
/// Edges that must be behind a feature.
const BY_FEATURE: &[(&str, &str)] = &[("gpu-context", "gpu-copy"), ("gpu-context", "gpu-nccl")];
/// Packages that may use anything, and that no library may use.
const ON_TOP: &[&str] = &["gpu-cli", "gpu-benches", "gpu-compat", "gpu-docs", "gpu-testkit"];

fn below(name: &str) -> Option<&'static [&'static str]> {
    LAYERS.iter().find(|layer| layer.0 == name).map(|layer| layer.1)
}

fn reaches(from: &str, to: &str) -> bool {
    below(from).unwrap_or_default().iter().any(|&next| next == to || reaches(next, to))
}

/// Fails with every edge that breaks the layers. Tests may depend on anything.
pub(crate) fn check(packages: &[Package]) -> Result<()> {
    let mut faults = Vec::new();
    for Package { name, json, .. } in packages {
        if ON_TOP.contains(&name.as_str()) {
            continue;
        }
        if below(name).is_none() {
            faults.push(format!("{name} has no place in xtask/src/layers.rs"));
            continue;
        }
        for dependency in items(&json["dependencies"]).filter(|edge| edge["kind"] != "dev") {
            let Some(used) = packages.iter().find(|other| dependency["name"] == other.name) else {
                continue;
            };
            let used = used.name.as_str();
            if !reaches(name, used) {
                faults.push(format!("{name} may not depend on {used}"));
            } else if BY_FEATURE.contains(&(name, used)) && dependency["optional"] != true {
                faults.push(format!("{name} may depend on {used} only behind a feature"));
            }
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn verdict(name: &str, dependency: Value) -> Result<(), String> {
        let package = |name: &str, dependencies| Package {
            name: name.to_owned(),
            folder: name.into(),
            json: json!({ "dependencies": dependencies }),
        };
        let others = ["gpu-sys", "gpu-sim", "gpu-copy", "gpu-nccl", "gpu-testkit"];
        let mut packages = Vec::from(others.map(|other| package(other, vec![])));
        packages.push(package(name, vec![dependency]));
        check(&packages).map_err(|error| error.to_string())
    }

    #[test]
    fn a_crate_may_use_what_lies_below_it_and_its_tests_anything() {
        assert_eq!(verdict("gpu-capi", json!({"name": "gpu-sys"})), Ok(()));
        assert_eq!(verdict("gpu-core", json!({"name": "libc"})), Ok(()));
        assert_eq!(verdict("gpu-core", json!({"name": "gpu-sim", "kind": "dev"})), Ok(()));
        assert_eq!(verdict("gpu-cli", json!({"name": "gpu-sim"})), Ok(()));
        assert_eq!(verdict("gpu-context", json!({"name": "gpu-nccl", "optional": true})), Ok(()));
    }

    #[test]
    fn every_other_edge_is_named() {
        for used in ["gpu-sim", "gpu-copy", "gpu-testkit"] {
            let fault = format!("gpu-core may not depend on {used}");
            assert_eq!(verdict("gpu-core", json!({"name": used, "optional": true})), Err(fault));
        }
        assert!(verdict("gpu-core", json!({"name": "gpu-sim", "kind": "build"})).is_err());
        let fault = verdict("gpu-context", json!({"name": "gpu-nccl"})).unwrap_err();
        assert!(fault.contains("behind a feature"), "{fault}");
        let fault = verdict("gpu-new", json!({"name": "libc"})).unwrap_err();
        assert!(fault.starts_with("gpu-new has no place"), "{fault}");
    }
}
