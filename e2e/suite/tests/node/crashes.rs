//! A killed daemon, damaged files and a failing disk.

use std::fs;
use std::time::Duration;

use e2e::manifest::CLAIMS;
use e2e::{Node, Plugin, assert_contains, eventually};
use futures::future::join_all;
use serde_json::{Value, json};
use vramshare_api::kubelet::dra::Claim;

use crate::{assert_undisturbed, cdi_text, set_daemon_present};

/// Prepares and unprepares a claim until the daemon dies. Gives whether it is prepared, if the last answer settles that.
async fn toggle(
    plugin: &Plugin,
    claim: &Claim,
    mut random: fastrand::Rng,
    mut is_prepared: Option<bool>,
) -> Option<bool> {
    for _ in 0..random.usize(..12) {
        let wanted = random.bool();
        let outcome = if wanted { plugin.prepare(claim).await.map(drop) } else { plugin.unprepare(claim).await };
        match outcome {
            Ok(()) => is_prepared = Some(wanted),
            Err(_) => return is_prepared.filter(|state| *state == wanted),
        }
    }
    is_prepared
}

/// `VRAMSHARE_KILLS=1000` runs it for longer.
#[test]
fn kill_9_at_random_points_loses_nothing() {
    let kills = std::env::var("VRAMSHARE_KILLS").map_or(50, |count| count.parse().unwrap());
    let (node, mut random) = (Node::up("h100"), fastrand::Rng::with_seed(9));
    node.run("bystander", json!({"request": "8Gi", "limit": "12Gi"}));
    let claims: Vec<Claim> =
        (0..8).map(|index| node.allocate_share(&format!("claim-{index}"), &node.gpu(0), "1Gi")).collect();
    set_daemon_present(&node, false);

    let (mut states, mut interrupted) = (vec![Some(false); claims.len()], 0);
    for round in 0..=kills {
        node.service("start", "daemon");
        let plugin = node.plugin();
        for (claim, state) in claims.iter().zip(&states) {
            let is_recorded = node.record_file(&claim.uid).exists();
            assert!(
                state.is_none_or(|state| state == is_recorded),
                "round {round}: {} is not as last answered",
                claim.name
            );
            eventually("each record has its CDI file", || node.cdi_file(&claim.uid).exists() == is_recorded);
        }
        eventually("no temporary file is left", || node.traces().iter().all(|name| !name.contains("tmp")));
        if round == kills {
            break;
        }
        let load =
            join_all(claims.iter().zip(&states).map(|(claim, state)| toggle(&plugin, claim, random.fork(), *state)));
        let kill = async {
            tokio::time::sleep(Duration::from_millis(random.u64(..60))).await;
            fs::write(node.path("/sys/fs/cgroup/services/daemon/cgroup.kill"), "1").unwrap();
        };
        states = node.runtime.block_on(async { tokio::join!(load, kill).0 });
        interrupted += states.iter().filter(|state| state.is_none()).count();
        node.service("stop", "daemon");
    }
    assert!(interrupted > kills / 5, "only {interrupted} calls were cut short");

    eventually("all agrees", || node.try_sh("vramshare inspect --driver-root /run/nvidia/driver", "").code == 0);
    assert!(!node.events("gpu-node").iter().any(|event| event.contains("UnreadableRecord")));
    claims.iter().for_each(|claim| node.unprepare(claim).unwrap());
    assert_undisturbed(&node, "bystander");
    assert_eq!(node.limits("bystander"), "8Gi/12Gi");
    node.end_all();
    assert_eq!(node.sh("find /run/vramshare /var/lib/kubelet/plugins -name '*tmp'"), "");
}

#[test]
fn damaged_files_are_mended_and_newer_records_left_alone() {
    let node = Node::up("h100");
    ["hurt", "newer", "lost"].iter().for_each(|name| node.run(name, json!({"limit": "20Gi"})));
    node.run("borrower", json!({"request": "10Gi"}));
    let (spec, good_spec) = (node.cdi_file(&node.uid("hurt")), cdi_text(&node, "hurt"));
    let [hurt, newer, lost] = ["hurt", "newer", "lost"].map(|name| node.record_file(&node.uid(name)));
    let good_record = fs::read(&hurt).unwrap();
    let holders = node.path(&format!("/run/vramshare/gpus/{}/holders.v1.json", node.gpu(0)));

    fs::write(&spec, good_spec.replace("limit=20Gi", "limit=80Gi")).unwrap();
    eventually("an edit is undone", || cdi_text(&node, "hurt") == good_spec);
    node.sh("rm /run/cdi/* /var/lib/kubelet/plugins/gpu.vramshare.io/bin/vramshare-hook-*");
    fs::write(&hurt, "garbage").unwrap();
    fs::write(&holders, "garbage").unwrap();
    eventually("all is back", || cdi_text(&node, "hurt") == good_spec && fs::read(&hurt).unwrap() == good_record);
    eventually("the holders are found again", || {
        fs::read_to_string(&holders).is_ok_and(|text| text.matches("inode").count() == 4)
    });
    node.restart("hurt");
    assert_eq!(node.limits("hurt"), "20Gi/20Gi");
    node.sh("rm -r /run/cdi /run/vramshare");
    eventually("the holders are found again", || {
        fs::read_to_string(&holders).is_ok_and(|text| text.matches("inode").count() == 4)
    });
    eventually("the directory is back", || cdi_text(&node, "hurt") == good_spec);

    // Without the API server, a restarted daemon cannot know what these three reserved.
    let (intruder, uid) = (node.allocate_share("intruder", &node.gpu(0), "20Gi"), node.uid("hurt"));
    let borrower = node.cgroup("borrower").unwrap();
    set_daemon_present(&node, false);
    let future_format = r#"{"version": 2, "shape": "unknown"}"#;
    fs::write(&hurt, &good_record[..good_record.len() / 2]).unwrap();
    fs::write(&newer, future_format).unwrap();
    fs::remove_file(&lost).unwrap();
    node.service("freeze", "apiserver");
    node.service("start", "daemon");
    std::thread::sleep(Duration::from_secs(4));
    assert_eq!(node.cgroup_limits(&borrower, 0), "10Gi/20Gi", "their memory is not lent");
    node.service("thaw", "apiserver");

    eventually("the records are rebuilt", || fs::read(&hurt).unwrap() == good_record && lost.exists());
    assert!(node.plugin_file(&format!("damaged/{uid}.json")).exists());
    node.wait_for_event("gpu-node", &format!("the record of claim {uid} is damaged (EOF"));
    node.wait_for_event("gpu-node", "has format 2, from a newer release");
    eventually("all four are counted", || node.daemon_page("/usage").contains(r#""reserved":"70Gi""#));
    let plugin = node.plugin();
    let attempt =
        node.runtime.block_on(async { tokio::time::timeout(Duration::from_secs(2), plugin.prepare(&intruder)).await });
    assert!(attempt.is_err() && !node.cdi_file(&intruder.uid).exists(), "{attempt:?}");
    node.restart("newer");
    assert_eq!((node.limits("newer"), fs::read_to_string(&newer).unwrap()), ("20Gi/20Gi".into(), future_format.into()));
    ["lost", "borrower"].iter().for_each(|pod| assert_undisturbed(&node, pod));
    node.end_all();
}

#[test]
fn a_failing_disk_or_api_server_fails_only_new_claims() {
    let node = Node::up("h100");
    node.run("running", json!({"limit": "8Gi"}));
    let [old, ending, new] = ["old", "ending", "new"].map(|name| node.allocate_share(name, &node.gpu(0), "1Gi"));
    set_daemon_present(&node, false);
    node.service("start", "daemon");
    let prepared = node.prepare(&old).unwrap();
    node.prepare(&ending).unwrap();
    let before = node.traces();

    for directory in ["/var/lib/kubelet/plugins/gpu.vramshare.io/claims", "/run/cdi"] {
        let copy =
            format!("mkdir -p /run/small; mount -t tmpfs -o size=64k none /run/small; cp -a {directory}/. /run/small/");
        node.sh(&format!(
            "{copy}; mount --bind /run/small {directory}; umount /run/small; cat /dev/zero >{directory}/.filler || true"
        ));
        assert_contains(&node.prepare(&new).unwrap_err(), "No space left on device");
        node.sh(&format!("rm {directory}/.filler; mount -o remount,bind,ro {directory}"));
        assert_contains(&node.prepare(&new).unwrap_err(), "Read-only file system");
        assert_eq!((node.prepare(&old).as_ref(), &node.traces()), (Ok(&prepared), &before));
        node.sh(&format!("umount {directory}"));
    }

    for (fail, recover) in [("freeze", "thaw"), ("stop", "start")] {
        node.service(fail, "apiserver");
        fs::remove_file(node.cdi_file(&old.uid)).unwrap();
        assert_eq!(node.prepare(&old).as_ref(), Ok(&prepared));
        assert!(node.cdi_file(&old.uid).exists());
        node.unprepare(&ending).unwrap();
        assert_contains(&node.prepare(&new).unwrap_err(), "cannot read the claim: the API server");
        node.service(recover, "apiserver");
        eventually("prepare works again", || node.prepare(&ending).is_ok());
    }
    eventually("the API server is ready", || node.try_sh("kubectl get --raw /readyz", "").code == 0);
    node.set_policy(json!({"maxSharesPerGpu": 7}));
    node.wait_for_device("/capacity/shares/value", "7");

    // One claim is deleted while the daemon is down, and another is made again under its name.
    node.service("stop", "daemon");
    ["old", "ending"]
        .iter()
        .for_each(|name| drop(node.call("DELETE", &format!("{CLAIMS}/{name}"), &Value::Null).unwrap()));
    let namesake = node.allocate_share("old", &node.gpu(0), "72Gi");
    node.service("start", "daemon");
    assert_contains(&node.prepare(&old).unwrap_err(), "the claim has been deleted");
    node.prepare(&namesake).unwrap();
    assert!(!node.record_file(&old.uid).exists() && !node.cdi_file(&ending.uid).exists());
    node.unprepare(&old).unwrap();
    assert_contains(&cdi_text(&node, "old"), "limit=72Gi");
    node.unprepare(&namesake).unwrap();
    assert_undisturbed(&node, "running");
    assert_eq!(node.limits("running"), "8Gi/8Gi");
    node.end_all();
}

#[test]
fn a_refused_status_is_written_once_the_right_is_granted() {
    let node = Node::up("h100");
    let set_verbs = |verbs: &str| {
        let patch = format!(r#"[{{"op": "replace", "path": "/rules/2/verbs", "value": ["{verbs}"]}}]"#);
        node.sh(&format!("kubectl patch clusterrole vramshare --type=json -p '{patch}'"))
    };
    set_verbs("get");
    node.run("pod", json!({"limit": "4Gi"}));
    eventually("the write is refused", || {
        node.sh("kubectl logs -n vramshare daemonset/vramshare").contains("cannot write the claim's status")
    });
    set_verbs("update");
    eventually("the status is there", || node.get(&format!("{CLAIMS}/pod"))["status"]["devices"].is_array());
}
