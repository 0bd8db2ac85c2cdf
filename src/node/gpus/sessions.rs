//! One NVML for each GPU in use. Each holds only its own GPU open, so that any other can be reset.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use vramshare_enforce::nvml::Nvml;

pub struct Sessions {
    driver_root: PathBuf,
    by_gpu: Mutex<HashMap<String, Weak<Nvml>>>,
}

impl Sessions {
    pub fn new(driver_root: PathBuf) -> Self {
        Self { driver_root, by_gpu: Mutex::default() }
    }

    /// It starts on first use, and ends with its last user.
    pub fn of(&self, gpu: &str) -> Arc<Nvml> {
        let mut by_gpu = self.by_gpu.lock().unwrap();
        let session = by_gpu.get(gpu).and_then(Weak::upgrade);
        let session = session.unwrap_or_else(|| Arc::new(Nvml::copy_for_gpu(&self.driver_root, gpu)));
        by_gpu.insert(gpu.into(), Arc::downgrade(&session));
        session
    }
}
