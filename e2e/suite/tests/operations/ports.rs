//! What a pod can get from the daemon's ports, and do to them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Instant;

use e2e::{Node, assert_contains, eventually};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

const PLAIN: u16 = 9410;
const SECURE: u16 = 9411;

fn daemon_address(node: &Node) -> String {
    node.list("/api/v1/namespaces/vramshare/pods")[0]["status"]["podIP"].as_str().unwrap().into()
}

/// Runs `action` in the network of a running pod.
fn from_pod<T: Send>(node: &Node, pod: &str, action: impl FnOnce() -> T + Send) -> T {
    let processes = fs::read_to_string(node.cgroup(pod).unwrap().join("cgroup.procs")).unwrap();
    let network = File::open(format!("/proc/{}/ns/net", processes.lines().next().unwrap())).unwrap();
    let inside = || {
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        action()
    };
    std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
}

/// The whole response, or nothing if the daemon cuts the connection.
fn ask(mut stream: TcpStream, request: &str) -> String {
    stream.write_all(request.as_bytes()).and_then(|()| io::read_to_string(stream)).unwrap_or_default()
}

fn get(daemon: &str, path: &str) -> String {
    ask(TcpStream::connect((daemon, PLAIN)).unwrap(), &format!("GET {path} HTTP/1.0\r\n\r\n"))
}

/// The page, or the status of the refusal. On a busy machine the API server may not review a token in time.
fn scrape(daemon: &str, path: &str, token: Option<&str>) -> Result<String, u16> {
    e2e::wait_for("the token is reviewed", || Some(scrape_once(daemon, path, token)).filter(|page| *page != Err(503)))
}

fn scrape_once(daemon: &str, path: &str, token: Option<&str>) -> Result<String, u16> {
    let mut config = kube::Config::new(format!("https://{daemon}:{SECURE}").parse().unwrap());
    (config.accept_invalid_certs, config.default_retry) = (true, false);
    config.auth_info.token = token.map(Into::into);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let request = http::Request::get(path).body(Vec::new()).unwrap();
    match runtime.block_on(async { kube::Client::try_from(config).unwrap().request_text(request).await }) {
        Ok(page) => Ok(page),
        Err(kube::Error::Api(status)) => Err(status.code),
        Err(error) => panic!("{error:?}"),
    }
}

fn new_token(node: &Node, namespace: &str, account: &str) -> String {
    node.sh(&format!("kubectl create token -n {namespace} {account}")).trim().into()
}

pub fn a_pod_learns_nothing_of_others(node: &Node, pod: &str) {
    let daemon = &daemon_address(node);
    let (own_token, readers_token) =
        (new_token(node, "default", "default"), new_token(node, "vramshare", "vramshare-metrics"));
    from_pod(node, pod, || {
        for path in ["/usage", "/metrics"] {
            let response = get(daemon, path);
            assert!(response.contains(" 403 ") && !response.contains(pod), "{response}");
        }
        assert_eq!(scrape(daemon, "/metrics", None), Err(401));
        assert_eq!(scrape(daemon, "/metrics", Some("made-up")), Err(401));
        assert_eq!(scrape(daemon, "/metrics", Some(&own_token)), Err(403));
        assert_eq!(scrape(daemon, "/usage", Some(&own_token)), Err(404));
        assert_contains(&scrape(daemon, "/metrics", Some(&readers_token)).unwrap(), &format!("pod=\"{pod}\""));
    });
}

pub fn a_flood_costs_only_its_sender(node: &Node, pod: &str) {
    let daemon = &daemon_address(node);
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let open_idle = |port, number| Vec::from_iter((0..number).map(|_| TcpStream::connect((&**daemon, port)).unwrap()));
    let descriptors = || fs::read_dir(node.daemon_processes()[0].join("fd")).unwrap().count();
    let before = descriptors();

    let idle = from_pod(node, pod, || [PLAIN, SECURE].map(|port| open_idle(port, 1100)));
    // These come after the flood in each port's queue, so the daemon has seen all of it once they are answered.
    assert_contains(&get(daemon, "/livez"), " 200 ");
    scrape(daemon, "/metrics", Some(&new_token(node, "vramshare", "vramshare-metrics"))).unwrap();
    assert!(descriptors() < before + 200, "{} descriptors, after {before}", descriptors());
    drop(idle);

    // It is tried again only because a busy machine may outlast a connection's lifetime.
    eventually("a slow probe outlives a flood that began after it", || {
        let probe = TcpStream::connect((&**daemon, PLAIN)).unwrap();
        let _idle = from_pod(node, pod, || open_idle(PLAIN, 200));
        get(daemon, "/livez").contains(" 200 ") && ask(probe, "GET /readyz HTTP/1.0\r\n\r\n").contains(" 200 ")
    });

    let long = format!("GET /livez HTTP/1.0\r\nFiller: {}\r\n\r\n", "x".repeat(100_000));
    assert!(!from_pod(node, pod, || ask(open_idle(PLAIN, 1).remove(0), &long)).contains(" 200 "));

    let (start, reviews_before) = (Instant::now(), token_reviews(node));
    let refusals = from_pod(node, pod, || {
        Vec::from_iter((0..40).map(|index| scrape(daemon, "/metrics", Some(&format!("bad-{index}"))).unwrap_err()))
    });
    assert!(refusals.contains(&429));
    // A burst of ten, one more in ten seconds, and Prometheus's own once a minute.
    let reviews = token_reviews(node) - reviews_before;
    assert!((1..=12 + start.elapsed().as_secs() / 5).contains(&reviews), "{reviews} reviews");
    scrape(daemon, "/metrics", Some(&new_token(node, "vramshare", "vramshare-metrics"))).unwrap();
}

fn token_reviews(node: &Node) -> u64 {
    let metrics = node.sh("kubectl get --raw /metrics");
    let series =
        metrics.lines().filter(|line| line.starts_with("apiserver_request_total") && line.contains("tokenreviews"));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}
