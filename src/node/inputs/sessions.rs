//! One NVML for each GPU in use. Each holds only its own GPU open, so that any other can be reset.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use vramshare_enforce::nvml::Nvml;

use crate::config::Paths;

pub struct Sessions {
    paths: Arc<Paths>,
    by_gpu: Mutex<HashMap<String, Weak<Session>>>,
}

/// It starts on first use, and ends with its last user.
pub struct Session(Option<Nvml>);

impl Sessions {
    pub fn new(paths: Arc<Paths>) -> Self {
        Self { paths, by_gpu: Mutex::default() }
    }

    /// `gpu` is a physical GPU, not a MIG instance.
    pub fn of(&self, gpu: &str) -> Arc<Session> {
        let mut by_gpu = self.by_gpu.lock().unwrap();
        if let Some(session) = by_gpu.get(gpu).and_then(Weak::upgrade) {
            return session;
        }
        let session = Arc::new(Session(Some(Nvml::copy_for_gpu(&self.paths.mounted_driver_root(), gpu))));
        by_gpu.insert(gpu.into(), Arc::downgrade(&session));
        session
    }
}

impl std::ops::Deref for Session {
    type Target = Nvml;

    fn deref(&self) -> &Nvml {
        self.0.as_ref().expect("it is taken only as the session is dropped")
    }
}

/// NVML is shut down on a thread of its own, since that can hang and the last user may be a cancelled call.
impl Drop for Session {
    fn drop(&mut self) {
        let nvml = self.0.take();
        std::thread::spawn(move || drop(nvml));
    }
}
