//! The plugin among other programs.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use e2e::{Node, Outcome, assert_contains, eventually, programs};
use serde_json::{Value, json};

pub fn pipes_terminals_and_completions_work(node: &Node) {
    let two_frames = node.try_sh("kubectl vram top --watch | grep -m 2 -c REQUEST", "");
    assert_eq!((two_frames.code, &*two_frames.text), (141, "2\n"));

    let on_terminal = |variables| node.sh(&format!("env {variables} script -qec 'kubectl vram top' /dev/null"));
    assert_contains(&on_terminal("-u NO_COLOR TERM=xterm"), "\u{1b}[32m");
    assert!(!on_terminal("NO_COLOR=1 TERM=xterm").contains('\u{1b}'));

    let directory = node.state().display().to_string();
    std::os::unix::fs::symlink(programs().join("kubectl-vram"), format!("{directory}/kubectl_complete-vram")).unwrap();
    for (words, first) in [
        ("ex", "explain\t"),
        ("explain note", "notebook\n"),
        ("explain -n team ''", "whisper\n"),
        ("top -n te", "team\n"),
        ("top --context ''", "test\n"),
    ] {
        let answer = node.sh(&format!("PATH={directory}:$PATH kubectl __complete vram {words}"));
        assert!(answer.starts_with(first), "{words}: {answer}");
    }
    assert_contains(&node.sh("source <(kubectl vram completion bash); complete -p kubectl-vram"), "-F");
}

pub fn proxies_are_used_or_passed_by(node: &Node) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = listener.local_addr().unwrap();
    let tunnels = Arc::new(AtomicUsize::new(0));
    let counter = tunnels.clone();
    std::thread::spawn(move || {
        for client in listener.incoming() {
            counter.fetch_add(1, Ordering::Relaxed);
            tunnel_to_the_api_server(client.unwrap());
        }
    });
    let shows_use = |variables: &str| {
        let report: Value = node.sh(&format!("{variables} kubectl vram top -o json")).parse().unwrap();
        report["gpus"][0]["used"].is_string()
    };
    for no_proxy in ["10.200.0.1", "example.com,,10.0.0.0/8,"] {
        eventually("use is shown", || shows_use(&format!("HTTPS_PROXY=http://{proxy} NO_PROXY={no_proxy}")));
    }
    assert_eq!(tunnels.load(Ordering::Relaxed), 0);
    eventually("use is shown", || shows_use(&format!("https_proxy={proxy} NO_PROXY=example.com")));
    assert_ne!(tunnels.load(Ordering::Relaxed), 0);
}

fn tunnel_to_the_api_server(mut client: TcpStream) {
    let head: Vec<String> =
        BufReader::new(&client).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], "CONNECT 10.200.0.1:443 HTTP/1.1");
    let server = TcpStream::connect("10.200.0.1:443").unwrap();
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
    for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
        std::thread::spawn(move || std::io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)));
    }
}

#[test]
fn a_silent_server_is_a_one_line_error() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("http://{}", silent.local_addr().unwrap());
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let clusters = json!([{"name": "silent", "cluster": {"server": server}}]);
    let config = json!({"clusters": clusters, "contexts": [{"name": "silent", "context": {"cluster": "silent"}}]});
    serde_json::to_writer(&kubeconfig, &config).unwrap();
    for words in [&["top"][..], &["explain", "web"], &["doctor"]] {
        let mut command = Command::new(programs().join("kubectl-vram"));
        command.env_clear().args(words).args(["--context=silent", "--request-timeout=100ms", "--kubeconfig"]);
        let error = Outcome::of(command.arg(kubeconfig.path()), "").failure();
        assert_eq!(error, format!("error: no answer from {server} within 100ms\n"));
    }
}
