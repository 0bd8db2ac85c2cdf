//! Finds the NVIDIA driver's files under the directory where it is installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub const NVML: &str = "libnvidia-ml.so.1";
/// Below a driver root: distributions and the GPU Operator, then GKE, then Talos.
const LIBRARY_DIRECTORIES: [&str; 9] = [
    "usr/lib64",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "lib64",
    "lib/x86_64-linux-gnu",
    "lib/aarch64-linux-gnu",
    "usr/lib",
    "usr/local/lib",
    "usr/local/glibc/usr/lib",
];

/// NVML's real path.
pub fn find_library(driver_root: &Path) -> Result<PathBuf> {
    find(driver_root, &LIBRARY_DIRECTORIES, NVML).with_context(|| {
        format!("no {NVML} under {}; install the NVIDIA driver or set the driver root", driver_root.display())
    })
}

/// The real path of the first such file. Absolute links, such as Debian's alternatives, are followed within the root.
pub fn find(driver_root: &Path, directories: &[&str], name: &str) -> Option<PathBuf> {
    let resolve = |directory: &&str| {
        let mut path = driver_root.join(directory).join(name);
        for _ in 0..16 {
            let Ok(target) = path.read_link() else { break };
            path = target.strip_prefix("/").map_or_else(|_| path.with_file_name(&target), |it| driver_root.join(it));
        }
        path.is_file().then_some(path)
    };
    directories.iter().find_map(resolve)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_library_is_found_on_gke_and_through_debians_alternatives() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        assert!(find_library(root.path()).unwrap_err().to_string().contains("set the driver root"));

        fs::write(at("lib64/libnvidia-ml.so.580.1"), "").unwrap();
        symlink("libnvidia-ml.so.580.1", at("lib64/libnvidia-ml.so.1")).unwrap();
        assert_eq!(find_library(root.path()).unwrap(), at("lib64/libnvidia-ml.so.580.1"));

        fs::write(at("usr/lib/current/ml.so"), "").unwrap();
        symlink("/usr/lib/current/ml.so", at("etc/alternatives/ml")).unwrap();
        symlink("/etc/alternatives/ml", at("usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1")).unwrap();
        assert_eq!(find_library(root.path()).unwrap(), at("usr/lib/current/ml.so"));
    }
}
