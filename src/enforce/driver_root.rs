//! Finds the NVIDIA driver's files under the directory where it is installed.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};

use crate::loader_cache;

pub const NVML: &str = "libnvidia-ml.so.1";
/// Where loaders look without a cache: on distributions, in the GPU Operator's and GKE's driver roots, and on Talos.
const LIBRARY_DIRECTORIES: [&str; 10] = [
    "usr/lib64",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "lib64",
    "lib/x86_64-linux-gnu",
    "lib/aarch64-linux-gnu",
    "usr/lib",
    "usr/local/lib",
    "usr/local/glibc/usr/lib",
    "usr/local/glibc/lib",
];
/// As in Linux.
const MAX_LINKS: u32 = 40;

pub struct Library {
    /// The directory in which the search met its name.
    pub listed_in: PathBuf,
    /// With all links resolved.
    pub path: PathBuf,
}

/// NVML's real path.
pub fn find_nvml(driver_root: &Path) -> Result<PathBuf> {
    let library = find_library(driver_root, NVML).with_context(|| {
        format!("no {NVML} under {}; install the NVIDIA driver or set the driver root", driver_root.display())
    })?;
    Ok(library.path)
}

/// Searches as the root's own loader does: in its cache, and then in the usual directories.
pub fn find_library(root: &Path, name: &str) -> Option<Library> {
    let cache = fs::read(resolve(root, Path::new("etc/ld.so.cache"))).unwrap_or_default();
    let usual = LIBRARY_DIRECTORIES.iter().map(|directory| Path::new(directory).join(name));
    loader_cache::paths_of(&cache, name).chain(usual).find_map(|listed| {
        let path = Some(resolve(root, &listed)).filter(|path| is_native_library(path))?;
        Some(Library { listed_in: resolve(root, listed.parent()?), path })
    })
}

/// Passes over the 32-bit library of the same name, and the empty file that an earlier bind mount leaves behind.
fn is_native_library(path: &Path) -> bool {
    const ELF_64: &[u8] = b"\x7fELF\x02";
    let machine = if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };
    let mut header = [0; 20];
    let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_ok();
    is_read && header.starts_with(ELF_64) && header.ends_with(&machine.to_ne_bytes())
}

/// Where `path` leads for a process whose root is `root`. What does not exist is kept as it is written.
///
/// `openat2` would do this, but needs Linux 5.6 and gives no path.
pub fn resolve(root: &Path, path: &Path) -> PathBuf {
    let mut resolved = root.to_owned();
    walk(root, &mut resolved, path, &mut { MAX_LINKS });
    resolved
}

fn walk(root: &Path, resolved: &mut PathBuf, path: &Path, links_left: &mut u32) {
    for component in path.components() {
        match component {
            Component::RootDir => *resolved = root.into(),
            Component::ParentDir if resolved != root => drop(resolved.pop()),
            Component::Normal(name) => {
                resolved.push(name);
                if let (1.., Ok(target)) = (*links_left, resolved.read_link()) {
                    *links_left -= 1;
                    resolved.pop();
                    walk(root, resolved, &within(root, target), links_left);
                }
            }
            _ => {}
        }
    }
}

/// In a driver root that is a plain directory, such as `/opt/nvidia`, links spell that directory out as the host sees it.
fn within(root: &Path, target: PathBuf) -> PathBuf {
    let Ok(relative) = target.strip_prefix("/") else { return target };
    let inside = |host: &Path| Some(Path::new("/").join(host.join(relative).strip_prefix(root).ok()?));
    root.ancestors().skip(1).find_map(inside).unwrap_or(target)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::loader_cache::tests::cache;

    struct Root(tempfile::TempDir);

    impl Root {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap())
        }

        fn at(&self, path: &str) -> PathBuf {
            let path = self.0.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        }

        /// Makes a file that starts as this program does, with this ELF class.
        fn library(&self, path: &str, class: u8) -> PathBuf {
            let mut header = [0; 64];
            File::open("/proc/self/exe").unwrap().read_exact(&mut header).unwrap();
            header[4] = class;
            fs::write(self.at(path), header).unwrap();
            self.at(path)
        }

        fn nvml(&self) -> PathBuf {
            find_nvml(self.0.path()).unwrap()
        }
    }

    #[test]
    fn the_library_is_found_on_talos_on_gke_and_through_debians_alternatives() {
        let root = Root::new();
        assert!(find_nvml(root.0.path()).unwrap_err().to_string().contains("set the driver root"));

        let talos = root.library("usr/local/glibc/usr/lib/libnvidia-ml.so.1", 2);
        assert_eq!(root.nvml(), talos);

        let gke = root.library("lib64/libnvidia-ml.so.580.1", 2);
        symlink("libnvidia-ml.so.580.1", root.at("lib64/libnvidia-ml.so.1")).unwrap();
        assert_eq!(root.nvml(), gke);

        let debian = root.library("usr/lib/current/ml.so", 2);
        symlink("/usr/lib/current/ml.so", root.at("etc/alternatives/ml")).unwrap();
        symlink("/etc/alternatives/ml", root.at("usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1")).unwrap();
        assert_eq!(root.nvml(), debian);
    }

    #[test]
    fn the_loaders_cache_comes_first_and_what_cannot_be_loaded_is_passed_over() {
        let root = Root::new();
        fs::write(root.at("usr/lib64/libnvidia-ml.so.1"), "").unwrap();
        root.library("lib64/libnvidia-ml.so.1", 1);
        let usual = root.library("usr/lib/libnvidia-ml.so.1", 2);
        assert_eq!(root.nvml(), usual);

        let listed = ["/gone", "/lib64", "/usr/lib/nvidia/tesla"].map(|directory| format!("{directory}/{NVML}"));
        fs::write(root.at("etc/ld.so.cache"), cache(&listed.each_ref().map(|path| (NVML, &**path)))).unwrap();
        assert_eq!(root.nvml(), usual);
        let bottlerocket = root.library("usr/lib/nvidia/tesla/libnvidia-ml.so.1", 2);
        assert_eq!(root.nvml(), bottlerocket);
    }

    #[test]
    fn no_link_leads_out_of_the_root() {
        let root = Root::new();
        for (link, target) in [("var/run", "/run"), ("up", "../../../etc"), ("loop", "/loop"), ("lib", "usr/lib")] {
            symlink(target, root.at(link)).unwrap();
        }
        for (path, real) in
            [("/var/run/cdi", "run/cdi"), ("up/passwd", "etc/passwd"), ("/loop", "loop"), ("lib/../bin", "usr/bin")]
        {
            assert_eq!(resolve(root.0.path(), Path::new(path)), root.0.path().join(real));
        }
    }

    #[test]
    fn a_link_may_name_the_driver_root_as_the_host_sees_it() {
        let host = Root::new();
        let library = host.library("opt/nvidia/580/ml.so", 2);
        symlink("/opt/nvidia/580/ml.so", host.at("opt/nvidia/lib64/libnvidia-ml.so.1")).unwrap();
        assert_eq!(find_nvml(&host.at("opt/nvidia")).unwrap(), library);
    }
}
