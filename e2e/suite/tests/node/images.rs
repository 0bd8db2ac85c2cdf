//! The interposer's limit holds whatever the image and the pod look like, or the container is refused.

use e2e::manifest::{self, CLAIMS, PODS};
use e2e::{Node, Sandbox, assert_contains, eventually, programs};
use serde_json::{Value, json};

const LOADER: &str = "lib64/ld-linux-x86-64.so.2";
/// The workload does not need it, so only a preload list brings it in.
const OWN_PRELOAD: &str = "/lib/x86_64-linux-gnu/librt.so.1";

/// Submits a pod with a limit of 4Gi that runs as user 1000. `script` runs in the root of its image, and `change` edits
/// the pod's spec.
fn submit(node: &Node, name: &str, script: &str, change: impl FnOnce(&mut Value)) {
    let mut pod = manifest::pod(name, &[name]);
    if !script.is_empty() {
        node.sh(&format!(
            r#"mkdir -p /run/image/root; cd /run/image; tar -xf {images}/vramshare-workload.tar; tar -C root -xf layer.tar
            (cd root; {script})
            old=$(sha256sum <layer.tar | head -c 64); tar -C root -cf layer.tar .
            sed -i "s/$old/$(sha256sum <layer.tar | head -c 64)/" config.json; sed -i s/workload:dev/workload:{name}/ manifest.json
            tar -c config.json manifest.json layer.tar | ctr -n k8s.io images import -; rm -r /run/image"#,
            images = programs().join("images").display()
        ));
        pod["spec"]["containers"][0]["image"] = manifest::WORKLOAD.replace(":dev", &format!(":{name}")).into();
    }
    pod["spec"]["containers"][0]["securityContext"] = json!({"runAsUser": 1000, "readOnlyRootFilesystem": true});
    change(&mut pod["spec"]);
    node.create(CLAIMS, &manifest::claim(name, manifest::devices(json!({"limit": "4Gi"}))));
    node.create(PODS, &pod);
}

fn with_volume(mut volume: Value, mut mount: Value) -> impl FnOnce(&mut Value) {
    (volume["name"], mount["name"]) = ("volume".into(), "volume".into());
    move |spec| (spec["volumes"], spec["containers"][0]["volumeMounts"]) = (json!([volume]), json!([mount]))
}

fn config_map() -> Value {
    json!({"configMap": {"name": "files"}})
}

fn node_with_config_map() -> Node {
    let node = Node::up("h100-r580");
    node.sh(&format!("kubectl create configmap files --from-literal list={OWN_PRELOAD}"));
    node
}

#[track_caller]
fn assert_is_limited(node: &Node, pod: &str) {
    node.wait_until_running(pod);
    let outcome = node.exec(pod, "gpu-alloc 3Gi && ! gpu-alloc 5Gi");
    assert_eq!(outcome.code, 0, "{pod}: {}", outcome.text);
}

#[test]
fn the_limit_holds_for_any_permissions_links_volumes_and_loader() {
    let node = node_with_config_map();
    let as_is = |_: &mut Value| {};
    submit(&node, "closed", "mkdir -m 700 opt .vramshare", as_is);
    submit(&node, "linked", "rmdir etc; mkdir -p a/b; ln -s /a/b .vramshare", as_is);
    submit(&node, "own-list", &format!("echo {OWN_PRELOAD} >list; ln -s ../list etc/ld.so.preload"), as_is);
    submit(&node, "secret", "echo secret >key; chmod 600 key; ln -s /key etc/ld.so.preload", as_is);
    submit(&node, "way-out", "ln -s /proc/1/root/run/way-out etc/ld.so.preload", as_is);
    submit(&node, "other-loader", &format!("sed -i s,/etc/ld.so.preload,/nix/ld.so.preload, {LOADER}"), as_is);
    submit(&node, "opt", "", with_volume(config_map(), json!({"mountPath": "/opt"})));
    submit(&node, "etc", "", with_volume(json!({"emptyDir": {}}), json!({"mountPath": "/etc"})));
    let at_the_list = json!({"mountPath": "/etc/ld.so.preload", "subPath": "list"});
    submit(&node, "pods-list", "", with_volume(config_map(), at_the_list));

    for pod in ["closed", "linked", "own-list", "secret", "way-out", "other-loader", "opt", "etc", "pods-list"] {
        assert_is_limited(&node, pod);
    }
    for pod in ["own-list", "pods-list"] {
        let _running = node.workload(pod, &[]).holding("1Gi");
        assert_contains(&node.exec(pod, "cat /proc/$(pidof gpu-alloc)/maps").success(), OWN_PRELOAD);
    }
    assert_eq!(node.exec("secret", "cat /etc/ld.so.preload").success(), "/.vramshare/libvramshare.so\n");
    assert!(!node.path("/run/way-out").exists());
    node.end_all();
}

#[test]
fn a_container_that_the_library_cannot_reach_is_refused_with_the_fix() {
    let node = node_with_config_map();
    // As musl's, this loader reads no list.
    let no_list = format!("sed -i s,/etc/ld.so.preload,/etc/ld.so.nothing, {LOADER}");
    let run_the_workload = |spec: &mut Value| spec["containers"][0]["command"] = json!(["gpu-alloc", "1Mi", "--hold"]);
    submit(&node, "no-list", &no_list, |spec| {
        run_the_workload(spec);
        *spec = Sandbox::CRUN.around(json!({"spec": spec}))["spec"].take();
    });
    submit(&node, "static", &format!("rm {LOADER}"), |_| {});
    submit(&node, "closed-etc", "chmod 700 etc", |_| {});
    node.sh("mkdir /run/host-etc");
    submit(&node, "host-etc", "", |spec| {
        let mount = json!({"mountPath": "/etc", "mountPropagation": "Bidirectional"});
        with_volume(json!({"hostPath": {"path": "/run/host-etc"}}), mount)(spec);
        spec["containers"][0]["securityContext"] = json!({"privileged": true});
    });
    for (pod, cause) in [
        ("no-list", r#""/bin/gpu-alloc" runs under the loader "/lib64/ld-linux-x86-64.so.2""#),
        ("static", "the image has no glibc"),
        ("closed-etc", r#"the container's user cannot read "/etc/ld.so.preload""#),
        ("host-etc", "propagate to the host"),
    ] {
        let event = node.wait_for_event(pod, "GpuStartRefused");
        assert_contains(&event, cause);
        assert_contains(&event, "LD_PRELOAD=/.vramshare/libvramshare.so");
        assert!(!node.is_running(pod));
        assert_eq!(node.events(pod).iter().filter(|event| event.starts_with("GpuStartRefused")).count(), 1);
    }
    assert_eq!(node.sh("ls /run/host-etc | grep preload || true"), "");
    assert_eq!(node.sh("find /var/lib/kubelet/plugins/gpu.vramshare.io/shares -type f"), "");

    submit(&node, "fixed", &no_list, |spec| {
        run_the_workload(spec);
        spec["containers"][0]["env"] = json!([{"name": "LD_PRELOAD", "value": "/.vramshare/libvramshare.so"}]);
    });
    assert_is_limited(&node, "fixed");
    node.end_all();
}

#[test]
fn what_a_container_writes_is_bounded_and_ends_with_it() {
    let node = Node::up("h100-r580");
    submit(&node, "root", "", |spec| {
        with_volume(json!({"emptyDir": {}}), json!({"mountPath": "/opt"}))(spec);
        spec["containers"][0]["securityContext"] = json!({});
    });
    assert_is_limited(&node, "root");
    assert_eq!(node.exec("root", "chown -R 5 /opt && ls -A /opt").success(), "");
    for (script, error) in [
        ("cat /dev/zero >>ledger", "No space left"),
        ("for i in $(seq 100); do mkdir d && cd d || exit; done", "No space left"),
        ("rm limit", "busy"),
        ("touch ../new", "Read-only"),
        ("cd ../shares/*; touch new", "Read-only"),
        ("echo >/etc/ld.so.preload", "Read-only"),
    ] {
        assert_contains(&node.exec("root", &format!("cd /.vramshare/GPU-*; {script}")).failure(), error);
    }
    let bytes_on_the_node =
        node.sh("find /var/lib/kubelet/plugins/gpu.vramshare.io/shares -type f | xargs cat | wc -c");
    assert_eq!(bytes_on_the_node.trim(), "40");
    node.restart("root");
    assert_is_limited(&node, "root");

    // A container of release 0.1.0 could leave this.
    let directory = node.plugin_file(&format!("shares/{}", node.uid("root")));
    let (tree, above) = (directory.join("tree"), directory.join("above"));
    std::fs::create_dir(&tree).unwrap();
    for _ in 0..19_000 {
        std::fs::create_dir(&above).unwrap();
        std::fs::rename(&tree, above.join("d")).and_then(|()| std::fs::rename(&above, &tree)).unwrap();
    }
    node.end_all();
    eventually("it has been removed", || node.plugin_file("trash").read_dir().unwrap().next().is_none());
    node.run("next", json!({"limit": "80Gi"}));
    node.end_all();
}
