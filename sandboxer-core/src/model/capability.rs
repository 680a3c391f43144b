//! What a backend can do, by which the broker refuses a profile or a request.

super::words! {
    /// Something that a [`Backend`](crate::backend::Backend) can do.
    Capability {
        /// The backend keeps the workload from the host. Without this, a caller has to consent.
        Isolation,
        /// The backend supplies a connection to a guest.
        OwnerExec,
        /// The backend shows the host's system and the profile's `read_only` paths.
        HostPaths,
        /// The backend takes `workspace.mode = "bind"`.
        BindWorkspace,
        /// The backend takes `workspace.mode = "layered"`, over
        /// [`SandboxContext::lower_layer`](crate::backend::SandboxContext::lower_layer).
        Layers,
        /// The backend takes `image`.
        Images,
        /// The backend takes `user`. Its guest is root, and it reports an `image_user`.
        Accounts,
        /// The backend takes `[limits]`. The broker refuses a sandbox whose
        /// [`limits`](crate::Enforced::limits) fall short.
        Limits,
        /// The backend can enforce `network.mode = "none"`.
        NoNetwork,
        /// The backend takes the modes `allowlist` and `internet`, as it takes `none`, and
        /// `network.host_ports`. For these, its guest must be reachable through the socket
        /// `guest.sock` in [`SandboxContext::dir`](crate::backend::SandboxContext::dir).
        Gateway,
        /// The backend takes a `network.setup_mode` that differs from `network.mode`.
        SetupNetwork,
        /// The files of a sandbox that has ended can still be read.
        Reopen,
        /// A sandbox can be stopped, and started again for work on the same files.
        Resume,
        /// The workload's home and temporary folders are the sandbox's own, so that a `filesystem` snapshot
        /// may hold them and a rollback replace them.
        PrivateFolders,
/// A snapshot of its own kind restarts the machine. It leaves a new guest, for the broker to claim.
        ColdSnapshots,
        /// The backend takes `workspace.dir`, which the broker puts in the plan's `workdir`.
        WorkspaceDir,
    }
}
