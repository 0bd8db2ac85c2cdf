//! Decides who may read the metrics: a token's user, if the API server lets it `get` the path `/metrics`.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use ring::digest::{SHA256, digest};
use tokio::time::Instant;

use crate::client::ask_api;

pub const METRICS_PATH: &str = "/metrics";
/// Short enough to leave time for a scrape that goes on without the answer.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a permission stands before it is reviewed again.
const FRESH: Duration = Duration::from_secs(60);
/// How long it stands while the API server cannot answer.
const STALE: Duration = Duration::from_secs(15 * 60);
const MAX_READERS: usize = 64;
/// The least time between two reviews of unknown tokens, from all peers together.
const PACE: Duration = Duration::from_millis(100);
/// A peer may have `PEER_BURST` unknown tokens reviewed at once, and then one in each `PEER_PACE`.
const PEER_PACE: Duration = Duration::from_secs(10);
const PEER_BURST: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Allowed,
    Unauthenticated,
    Forbidden,
    /// The peer has sent too many unknown tokens.
    Throttled,
    /// The API server did not answer.
    Undecided,
}

#[derive(Default)]
pub struct Readers {
    /// When each token was last allowed, by its digest. Refused ones are not kept, so they cannot crowd these out.
    allowed: Mutex<HashMap<Vec<u8>, Instant>>,
    /// Unknown tokens wait for it, first come, first served.
    turns: tokio::sync::Mutex<Turns>,
}

#[derive(Default)]
struct Turns {
    last: Option<Instant>,
    /// When each peer will have its whole burst again. [`PACE`] bounds how many there can be.
    rested_at: HashMap<IpAddr, Instant>,
}

impl Readers {
    /// `review` asks the API server about the token, and is awaited only when that is needed.
    pub async fn judge(&self, token: &str, peer: IpAddr, review: impl Future<Output = Result<Verdict>>) -> Verdict {
        let key = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        let age = self.allowed.lock().unwrap().get(&key).map(Instant::elapsed).filter(|age| *age < STALE);
        match age {
            Some(age) if age < FRESH => return Verdict::Allowed,
            // A known reader does not queue behind strangers.
            Some(_) => {}
            None if self.turns.lock().await.take(peer).await => {}
            None => return Verdict::Throttled,
        }
        match review.await {
            Ok(verdict) => {
                self.remember(key, verdict);
                verdict
            }
            Err(error) => {
                tracing::warn!("cannot review a token for {METRICS_PATH}: {error:#}");
                if age.is_some() { Verdict::Allowed } else { Verdict::Undecided }
            }
        }
    }

    fn remember(&self, key: Vec<u8>, verdict: Verdict) {
        let mut allowed = self.allowed.lock().unwrap();
        allowed.remove(&key);
        if verdict != Verdict::Allowed {
            return;
        }
        if allowed.len() == MAX_READERS {
            let oldest = allowed.values().min().copied();
            allowed.retain(|_, since| Some(*since) != oldest);
        }
        allowed.insert(key, Instant::now());
    }
}

impl Turns {
    /// Waits for the next turn. A peer that has had its share gets none, and delays nobody.
    async fn take(&mut self, peer: IpAddr) -> bool {
        let now = Instant::now();
        self.rested_at.retain(|_, rested_at| *rested_at > now);
        let rested_at = *self.rested_at.get(&peer).unwrap_or(&now) + PEER_PACE;
        if rested_at > now + PEER_PACE * PEER_BURST {
            return false;
        }
        if let Some(last) = self.last {
            tokio::time::sleep_until(last + PACE).await;
        }
        self.last = Some(Instant::now());
        self.rested_at.insert(peer, rested_at);
        true
    }
}

pub async fn review(client: &Client, token: &str) -> Result<Verdict> {
    ask_api(REVIEW_TIMEOUT, async {
        let spec = TokenReviewSpec { token: token.into(), audiences: None };
        let question = TokenReview { spec, ..Default::default() };
        let status = Api::all(client.clone()).create(&PostParams::default(), &question).await?.status;
        let Some(user) = status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user)
        else {
            return Ok(Verdict::Unauthenticated);
        };

        let access = NonResourceAttributes { path: Some(METRICS_PATH.into()), verb: Some("get".into()) };
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(access),
            resource_attributes: None,
        };
        let question = SubjectAccessReview { spec, ..Default::default() };
        let status = Api::all(client.clone()).create(&PostParams::default(), &question).await?.status;
        Ok(if status.is_some_and(|status| status.allowed) { Verdict::Allowed } else { Verdict::Forbidden })
    })
    .await
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use futures::future::join_all;
    use tokio::time::advance;

    use super::Verdict::{Allowed, Forbidden, Throttled, Unauthenticated, Undecided};
    use super::*;

    /// `answer` is the API server's, if it is asked and answers.
    async fn judge(readers: &Readers, token: &str, peer: u8, answer: Option<Verdict>) -> Verdict {
        readers.judge(token, IpAddr::from([10, 0, 0, peer]), async { answer.ok_or(anyhow!("down")) }).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_permission_outlasts_an_outage_but_not_a_refusal() {
        let readers = Readers::default();
        for (wait, answer, verdict) in [
            (Duration::ZERO, None, Undecided),
            (Duration::ZERO, Some(Allowed), Allowed),
            (FRESH / 2, Some(Forbidden), Allowed),
            (FRESH, None, Allowed),
            (STALE, None, Undecided),
            (Duration::ZERO, Some(Allowed), Allowed),
            (FRESH, Some(Forbidden), Forbidden),
            (Duration::ZERO, None, Undecided),
        ] {
            advance(wait).await;
            assert_eq!(judge(&readers, "token", 1, answer).await, verdict);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_tokens_costs_only_its_sender() {
        let readers = Readers::default();
        judge(&readers, "known", 2, Some(Allowed)).await;
        advance(FRESH).await;
        let tokens = Vec::from_iter((0..1000).map(|index| index.to_string()));
        let verdicts = join_all(tokens.iter().map(|token| judge(&readers, token, 1, Some(Unauthenticated)))).await;
        assert_eq!(verdicts.iter().filter(|verdict| **verdict != Throttled).count(), PEER_BURST as usize);

        assert_eq!(judge(&readers, "known", 1, Some(Allowed)).await, Allowed);
        assert_eq!(judge(&readers, "new", 2, Some(Allowed)).await, Allowed);
        advance(PEER_PACE).await;
        assert_eq!(judge(&readers, "late", 1, Some(Allowed)).await, Allowed);
    }

    #[tokio::test(start_paused = true)]
    async fn many_peers_are_paced_and_leave_little_behind() {
        let (readers, start) = (Readers::default(), Instant::now());
        for peer in 0..=255 {
            judge(&readers, &peer.to_string(), peer, Some(Allowed)).await;
        }
        assert!(start.elapsed() >= PACE * 255);
        assert_eq!(readers.allowed.lock().unwrap().len(), MAX_READERS);
        assert!(readers.turns.lock().await.rested_at.len() < 110);
    }
}
