//! Runs the installed hook as the container runtime would, to learn whether a limited container can start.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use vramshare_api::report::{HOOK_PREFIX, Problem, ProblemKind};
use vramshare_enforce::files::Stamp;

use super::program;
use crate::config::Paths;

pub struct HookTrial {
    paths: Arc<Paths>,
    hook: PathBuf,
    /// The driver's version and the hook's file at the last trial, if that passed.
    passed: Option<(String, Option<Stamp>)>,
}

impl HookTrial {
    pub fn new(paths: Arc<Paths>, hook: &Path) -> Self {
        Self { paths, hook: hook.into(), passed: None }
    }

    /// A trial that passed stands until the driver or the hook's file is another.
    pub fn check(&mut self, driver_version: &str) -> Result<(), Problem> {
        let stamp = Stamp::of(&self.paths.mounted(&self.hook));
        // A hook that was deleted is about to be installed again.
        let is_same =
            |(version, tried): &(String, _)| version == driver_version && (stamp.is_none() || stamp == *tried);
        if self.passed.as_ref().is_some_and(is_same) {
            return Ok(());
        }
        self.passed = None;
        self.run().map_err(|error| self.diagnose(&error))?;
        self.passed = Some((driver_version.into(), stamp));
        Ok(())
    }

    fn run(&self) -> Result<()> {
        let host_root = CString::new(self.paths.host_root.as_os_str().as_bytes())?;
        let enter_host = move || Ok(rustix::process::chroot(&host_root).and_then(|()| rustix::process::chdir(c"/"))?);
        let mut command = Command::new(&self.hook);
        command.arg("check").arg("--driver-root").arg(&self.paths.driver_root).env_clear();
        // SAFETY: between fork and exec, the closure makes two system calls and allocates nothing.
        unsafe { command.pre_exec(enter_host) };
        let output = program::output("the hook", &mut command).context("the host cannot run the hook")?;
        // The C library gives an empty file to the shell, which succeeds.
        ensure!(!output.is_empty(), "the hook's file is damaged");
        Ok(())
    }

    fn diagnose(&self, error: &anyhow::Error) -> Problem {
        let hook = self.hook.display();
        if self.paths.is_noexec(&self.hook) {
            let message = format!("{hook} is on a noexec mount; set hookDir to a directory where programs may run");
            return Problem { kind: ProblemKind::NoExec, message };
        }
        // The hook's file is there, so what Linux misses is its loader.
        let lacks_loader =
            error.downcast_ref().is_some_and(|it: &std::io::Error| it.kind() == std::io::ErrorKind::NotFound);
        let hint = if lacks_loader && self.paths.mounted(&self.hook).exists() { "; the host has no glibc" } else { "" };
        Problem { kind: ProblemKind::Hook, message: format!("{hook}: {error:#}{hint}").replace(HOOK_PREFIX, "") }
    }
}
