//! The flags that say which cluster to ask, and as whom.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};

use crate::parsers::{name, timeout};
use crate::proxy;

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Connection {
    /// The namespace, instead of the context's
    #[arg(short, long, global = true, value_parser = name)]
    pub namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The user to impersonate
    #[arg(long = "as", global = true)]
    pub user: Option<String>,
    /// A group to impersonate; may be repeated
    #[arg(long = "as-group", global = true, value_name = "GROUP", requires = "user")]
    pub groups: Vec<String>,
    /// How long to wait for each answer; 0 waits for ever
    #[arg(long, global = true, value_name = "TIME", default_value = "15s", value_parser = timeout)]
    pub request_timeout: Duration,
}

impl Connection {
    pub fn read_kubeconfig(&self) -> Result<Kubeconfig> {
        match &self.kubeconfig {
            Some(path) => Ok(Kubeconfig::read_from(path)?),
            None => Ok(Kubeconfig::read()?),
        }
    }

    /// Without a kubeconfig it uses the pod's service account, unless a file or a context was named.
    pub async fn config(&self) -> Result<Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        match self.read_kubeconfig() {
            Ok(file) => {
                // SAFETY: the runtime has one thread, and starts another only to resolve a name for a request.
                let mut config = unsafe { proxy::hidden_from(Config::from_custom_kubeconfig(file, &options)) }.await?;
                // The kubeconfig's own proxy-url wins.
                if config.proxy_url.is_none() {
                    config.proxy_url = proxy::choose(&config.cluster_url, |name| std::env::var(name).ok())?;
                }
                Ok(config)
            }
            Err(error) if self.kubeconfig.is_some() || self.context.is_some() => Err(error),
            Err(error) => Config::incluster().context(error),
        }
    }
}
