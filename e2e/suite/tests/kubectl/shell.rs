//! The plugin among other programs.

use std::net::TcpListener;
use std::process::Command;

use e2e::{Node, Outcome, assert_contains, programs};
use serde_json::json;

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
