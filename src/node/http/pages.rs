//! What the daemon's pages say.

use std::sync::Arc;

use tokio::net::UnixStream;
use tokio::sync::watch;
use vramshare_api::report::{NodeUsage, Problem, ProblemKind};
use vramshare_core::claims::Claims;

use crate::inputs::snapshot::Inputs;
use crate::outputs::metrics::Metrics;
use crate::outputs::usage::{self, Readings};
use crate::readiness::{Problems, Registration};
use crate::sockets::Sockets;

pub struct Pages {
    pub inputs: Inputs,
    pub claims: watch::Receiver<Claims>,
    pub readings: Readings,
    pub metrics: Arc<Metrics>,
    pub problems: Problems,
    pub registration: watch::Receiver<Registration>,
    pub sharing_is_served: watch::Receiver<bool>,
    pub sockets: Sockets,
}

impl Pages {
    pub fn usage(&self) -> NodeUsage {
        let sharing_is_served = *self.sharing_is_served.borrow();
        let gpus = usage::gpus(&self.inputs.snapshot(), &self.claims.borrow(), &self.readings, sharing_is_served);
        NodeUsage { gpus, problems: self.problems() }
    }

    pub fn metrics(&self) -> String {
        self.metrics.encode(&self.usage())
    }

    /// Only what a restart can repair. Without NVML or the API server the daemon must live on, to serve unprepare.
    pub fn liveness(&self, mut broken_sockets: Vec<Problem>) -> Vec<Problem> {
        let registration = self.registration.borrow();
        if *registration != Registration::StandingBy {
            broken_sockets.extend(registration.problem());
        }
        broken_sockets
    }

    pub fn readiness(&self, broken_sockets: Vec<Problem>) -> Vec<Problem> {
        [broken_sockets, self.problems()].concat()
    }

    fn problems(&self) -> Vec<Problem> {
        let mut problems = self.inputs.problems();
        problems.extend(self.registration.borrow().problem());
        problems.extend(self.problems.list());
        problems
    }

    pub async fn broken_sockets(&self) -> Vec<Problem> {
        let mut sockets = vec![&self.sockets.dra];
        if *self.registration.borrow() != Registration::StandingBy {
            sockets.push(&self.sockets.registration);
        }
        let mut problems = Vec::new();
        for socket in sockets {
            if let Err(error) = UnixStream::connect(&socket.path).await {
                let message = format!("{}: {error}", socket.path.display());
                problems.push(Problem { kind: ProblemKind::Kubelet, message });
            }
        }
        problems
    }
}

/// The message, unless its kind may name a pod or a claim. A new kind is withheld until it is listed here.
pub fn for_anyone(problem: &Problem) -> String {
    use ProblemKind::{DriverStart, Gpus, Hook, Kubelet, NoDriver, NoExec, Policy, Slice, Toolkit, Wsl};
    match problem.kind {
        NoDriver | DriverStart | Wsl | Gpus | Toolkit | NoExec | Hook | Policy | Kubelet | Slice => {
            problem.message.clone()
        }
        kind => format!("{kind:?}: see `kubectl vram doctor`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_problems_of_the_node_itself_are_told_to_anyone() {
        let told = |kind| for_anyone(&Problem { kind, message: "team/secret".into() }).contains("secret");
        assert!(told(ProblemKind::NoDriver));
        assert!(![ProblemKind::Files, ProblemKind::Watchdog, ProblemKind::Other].into_iter().any(told));
    }
}
