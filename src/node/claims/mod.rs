//! Claims on this node. One flows one way: fetch, lock, plan, record, write CDI, reply.

pub mod book;
pub mod outputs;
pub mod plan;
pub mod prepare;
pub mod record;
pub mod spec;
pub mod status;
pub mod sweep;

use std::collections::BTreeMap;

use vramshare_api::Mib;

use record::{Access, Grant};

/// By GPU, for each that a claim holds.
pub type Holds = BTreeMap<String, Hold>;

/// The sum of the grants on one GPU. Admin access does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Hold {
    pub reserved: Mib,
    pub shared: u32,
    pub exclusive: u32,
    /// Grants that no limit bounds.
    pub unlimited: u32,
}

impl Hold {
    fn of(grant: &Grant) -> Self {
        let unlimited = grant.budget.is_none().into();
        match grant.access {
            Access::Shared { reserved } => Self { reserved, shared: 1, exclusive: 0, unlimited },
            Access::Exclusive => Self { reserved: Mib(0), shared: 0, exclusive: 1, unlimited },
            Access::Admin => Self::default(),
        }
    }

    fn add(&mut self, grant: &Grant) {
        let Self { reserved, shared, exclusive, unlimited } = Self::of(grant);
        self.reserved = self.reserved + reserved;
        self.shared += shared;
        self.exclusive += exclusive;
        self.unlimited += unlimited;
    }

    fn remove(&mut self, grant: &Grant) {
        let Self { reserved, shared, exclusive, unlimited } = Self::of(grant);
        self.reserved = self.reserved - reserved;
        self.shared -= shared;
        self.exclusive -= exclusive;
        self.unlimited -= unlimited;
    }
}
