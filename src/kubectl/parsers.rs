//! Reads the names and times that the command line takes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::jiff::SignedDuration;

/// Accepts only the name of a Kubernetes object, since it becomes part of a URL.
pub fn name(text: &str) -> Result<String> {
    let is_label = |label: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        !label.is_empty() && label.trim_matches('-') == label && label.bytes().all(is_allowed)
    };
    ensure!(
        text.len() <= 253 && text.split('.').all(is_label),
        "a name has up to 253 lower-case letters, digits, dashes and dots, and a letter or digit at each end"
    );
    Ok(text.into())
}

/// Reads a time as kubectl does: a bare number counts seconds, and 0 is for ever.
pub fn timeout(text: &str) -> Result<Duration> {
    const HINT: &str = "give a time such as 30s";
    let timeout = match text.parse::<u64>() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => {
            let signed: SignedDuration = text.parse().ok().context(HINT)?;
            Duration::try_from(signed).ok().context(HINT)?
        }
    };
    Ok(if timeout.is_zero() { Duration::MAX } else { timeout })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_change_a_url() {
        assert!(["a", "web-0", "ip-10-0-0-1.internal"].iter().all(|text| name(text).is_ok()));
        assert!(["", "..", "a/b", "a?b", "Web", "-a", "a."].iter().all(|text| name(text).is_err()));
    }

    #[test]
    fn timeouts_are_read_as_kubectl_reads_them() {
        for (text, milliseconds) in [("5", 5000), ("500ms", 500), ("1m30s", 90_000)] {
            assert_eq!(timeout(text).unwrap().as_millis(), milliseconds);
        }
        assert_eq!(timeout("0").unwrap(), Duration::MAX);
        assert!(timeout("-1s").is_err() && timeout("soon").is_err());
    }
}
