//! The options of `vramshare controller`.

#[derive(Clone, clap::Args)]
pub struct Options {
    /// This pod's name, under which it holds the Lease in its namespace
    #[arg(long, env = "POD_NAME")]
    pub identity: String,
    /// Read HAMi's quota key too
    #[arg(long)]
    pub hami: bool,
    /// A DeviceClass of our GPUs whose selectors do not name the driver
    #[arg(long = "device-class", value_name = "NAME")]
    pub device_classes: Vec<String>,
}
