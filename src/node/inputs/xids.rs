//! Listens for fatal Xids. That holds a GPU open, so it is done only on those that a claim holds.

use std::collections::{BTreeSet, HashMap};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use vramshare_enforce::nvml::Nvml;

use super::sessions::Sessions;

/// Double-bit and uncontained ECC errors, failed row remapping, NVLink, the bus, and the GPU's own processors. An
/// application's faults, such as 13, 31 and 43, are not among them.
const FATAL: [u64; 10] = [48, 62, 64, 74, 79, 95, 119, 120, 140, 143];
/// How long a listener may take to notice that it is no longer wanted.
const WAIT: Duration = Duration::from_secs(1);
const WAITS_BEFORE_RETRY: u32 = 5;

/// A GPU's UUID and the Xid.
type Event = (String, u64);

pub struct Listeners {
    sessions: Arc<Sessions>,
    /// A listener ends when its entry is dropped.
    wanted: HashMap<String, Arc<()>>,
    sender: Sender<Event>,
    events: Receiver<Event>,
}

impl Listeners {
    pub fn new(sessions: Arc<Sessions>) -> Self {
        let (sender, events) = mpsc::channel();
        Self { sessions, wanted: HashMap::new(), sender, events }
    }

    /// Listens on these GPUs and no others.
    pub fn follow(&mut self, gpus: BTreeSet<String>) {
        self.wanted.retain(|gpu, _| gpus.contains(gpu));
        for gpu in gpus {
            self.wanted.entry(gpu).or_insert_with_key(|gpu| {
                let token = Arc::new(());
                let wanted = Arc::downgrade(&token);
                let gpu = gpu.clone();
                let sessions = self.sessions.clone();
                let sender = self.sender.clone();
                std::thread::spawn(move || keep_listening(&gpu, &sessions, &wanted, &sender));
                token
            });
        }
    }

    pub fn next(&self, timeout: Duration) -> Option<Event> {
        self.events.recv_timeout(timeout).ok()
    }
}

fn keep_listening(gpu: &str, sessions: &Sessions, wanted: &Weak<()>, sender: &Sender<Event>) {
    let mut has_warned = false;
    while wanted.strong_count() > 0 {
        let outcome = listen(gpu, &sessions.of(gpu), wanted, sender);
        if let Err(error) = outcome {
            if !has_warned {
                tracing::warn!(gpu, "cannot listen for Xids, and will keep trying: {error:#}");
                has_warned = true;
            }
            std::thread::sleep(WAIT * WAITS_BEFORE_RETRY);
        }
    }
}

fn listen(gpu: &str, session: &Nvml, wanted: &Weak<()>, sender: &Sender<Event>) -> Result<()> {
    let nvml = nvml_wrapper::Nvml::builder().lib_path(session.path()?.as_os_str()).init()?;
    let events = nvml.device_by_uuid(gpu)?.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set()?)?;
    while wanted.strong_count() > 0 {
        match events.wait(WAIT.as_millis() as u32).map(|event| event.event_data) {
            Ok(Some(XidError::Value(xid))) if FATAL.contains(&xid) => sender.send((gpu.into(), xid))?,
            Ok(xid) => tracing::debug!(?xid, gpu, "an application caused an Xid"),
            Err(NvmlError::Timeout) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
