//! How much network a sandbox has.

super::words! {
    /// How much network the workload has.
    #[derive(Default)]
    NetworkMode {
        /// Its own loopback only.
        #[default]
        None,
        /// The names in `allow`, through a proxy.
        Allowlist,
        /// Whatever the backend's network reaches.
        Open,
    }
}
