//! How much network a sandbox has.

super::words! {
    /// How much network the workload has.
    #[derive(Default)]
    NetworkMode {
        /// Its own loopback only.
        #[default]
        None,
        /// What `allow` lists.
        Allowlist,
        /// Public addresses, and what `allow` lists.
        Internet,
        /// Whatever the backend's network reaches.
        Open,
    }
}

impl NetworkMode {
    /// Whether the workload's connections are made by a gateway.
    pub(crate) fn is_filtered(self) -> bool {
        matches!(self, Self::Allowlist | Self::Internet)
    }
}
