//! Chooses the proxy for the API server as kubectl does.
//!
//! kube's own choice differs: it refuses a `NO_PROXY` with a stray comma, and its names do not cover their subdomains.

use anyhow::{Context, Result};
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

/// `variable` reads the environment.
pub fn choose(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Uri>> {
    let in_either_case = |name: &str| {
        [name.to_owned(), name.to_lowercase()].iter().filter_map(|name| variable(name)).find(|value| !value.is_empty())
    };
    let name = if server.scheme_str() == Some("http") { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let Some(proxy) = in_either_case(name) else { return Ok(None) };
    if is_exempt(server, &in_either_case("NO_PROXY").unwrap_or_default()) {
        return Ok(None);
    }
    let url = if proxy.contains("://") { proxy } else { format!("http://{proxy}") };
    Ok(Some(url.parse().with_context(|| format!("{name} is not a URL such as http://proxy:3128"))?))
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    // The matcher knows neither ports nor `*.`, and takes `*` only for names.
    let own_port =
        format!(":{}", server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 }));
    let mut entries = vec![LOOPBACK];
    for entry in no_proxy.split(',').map(str::trim) {
        if entry == "*" {
            return true;
        }
        entries.push(entry.strip_suffix(&own_port).unwrap_or(entry).trim_start_matches('*').trim_matches(['[', ']']));
    }
    Matcher::builder().all("http://proxy").no(entries.join(",")).build_lossy().intercept(server).is_none()
}

/// Runs `load` with the proxy variables hidden, so that kube cannot fail on them.
///
/// # Safety
/// No other thread may be running.
pub async unsafe fn hidden_from<T>(load: impl Future<Output = T>) -> T {
    let saved = ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"].map(|name| (name, std::env::var_os(name)));
    for (name, _) in &saved {
        // SAFETY: the caller runs no other thread.
        unsafe { std::env::remove_var(name) };
    }
    let loaded = load.await;
    // Credential plugins need them again.
    for (name, value) in saved {
        if let Some(value) = value {
            // SAFETY: as above.
            unsafe { std::env::set_var(name, value) };
        }
    }
    loaded
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, no_proxy: &str) -> Option<String> {
        let variable = |name: &str| match name {
            "https_proxy" => Some("proxy:3128".to_owned()),
            "NO_PROXY" => Some(no_proxy.to_owned()),
            _ => None,
        };
        choose(&server.parse().unwrap(), variable).unwrap().map(|proxy| proxy.to_string())
    }

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        for (server, no_proxy, is_direct) in [
            ("https://api.example.com", "", false),
            ("https://api.example.com", "example.com", true),
            ("https://api.example.com", "*.example.com", true),
            ("https://api.example.com", ",<local>, .example.com ,", true),
            ("https://api.example.com", "ample.com,", false),
            ("https://api.example.com:6443", "api.example.com:6443", true),
            ("https://api.example.com:6443", "api.example.com:443", false),
            ("https://10.1.2.3", "10.0.0.0/8", true),
            ("https://10.1.2.3", "10.1.2.3:443", true),
            ("https://10.1.2.3", "a,*", true),
            ("https://[fd00::1]:6443", "[fd00::1]:6443", true),
            ("https://127.0.0.1:6443", "", true),
            ("http://api.example.com", "", true),
        ] {
            let expected = (!is_direct).then(|| "http://proxy:3128/".to_owned());
            assert_eq!(chosen(server, no_proxy), expected, "{server} with {no_proxy}");
        }
    }
}
