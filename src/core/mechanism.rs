//! The ways of enforcing a limit, by name. `vramshare-enforce` has what they do.

use std::fmt;

use vramshare_api::Mode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mechanism {
    Cgroup,
    Interposer,
}

impl Mechanism {
    /// The best comes first.
    pub const ALL: [Self; 2] = [Self::Cgroup, Self::Interposer];
    /// For a prepared claim where none is known to work. Its hook sets the limit or refuses to start the container, and
    /// it needs no mounts.
    pub const LAST_RESORT: Self = Self::Cgroup;

    pub fn mode(self) -> Mode {
        match self {
            Self::Cgroup => Mode::Cgroup,
            Self::Interposer => Mode::Interposer,
        }
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.mode().fmt(formatter)
    }
}

/// How limits are enforced on a GPU.
#[derive(Clone, Debug, PartialEq)]
pub enum Enforcement {
    By(Mechanism),
    /// The administrator's kill switch.
    Off,
    /// With the reason.
    Impossible(String),
}

impl Enforcement {
    pub fn mode(&self) -> Mode {
        match self {
            Self::By(mechanism) => mechanism.mode(),
            Self::Off => Mode::Off,
            Self::Impossible(_) => Mode::None,
        }
    }
}
