//! Reads version numbers, and checks that of Kubernetes.

use crate::finding::{Finding, Level};

const UPGRADE: &str = "Upgrade to 1.36, or to 1.35 with the DRAConsumableCapacity gate on.";

/// The major and minor number of a version such as `v1.34.3-gke.1`.
pub fn numbers(version: &str) -> Option<(u32, u32)> {
    let mut parts = version.trim_start_matches('v').split('.');
    let major = parts.next()?.parse().ok()?;
    let minor = parts.next()?.parse().ok()?;
    Some((major, minor))
}

pub fn minor(version: &str) -> Option<u32> {
    numbers(version).map(|(_, minor)| minor)
}

pub fn check(version: &str) -> Finding {
    let say = |level: Level, rest| level.of("version", format!("Kubernetes {version}{rest}."));
    match minor(version) {
        None => say(Level::Unknown, " is not a version that can be read").fix(UPGRADE),
        Some(..34) => say(Level::Fail, " cannot share GPUs").fix(UPGRADE),
        Some(34) => {
            say(Level::Fail, " has a scheduler that mishandles several shared GPUs, and can crash on them").fix(UPGRADE)
        }
        Some(_) => say(Level::Ok, ""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_judged_by_what_their_scheduler_can_do() {
        for (version, level) in [
            ("v1.33.9", Level::Fail),
            ("v1.34.3-gke.100", Level::Fail),
            ("v1.35.0", Level::Ok),
            ("v1.36.0+k3s1", Level::Ok),
            ("custom", Level::Unknown),
        ] {
            assert_eq!(check(version).level, level, "{version}");
        }
    }
}
