mod accounts;
mod applying;
mod audit;
mod background;
mod cancelling;
mod caps;
mod changes;
mod cli;
mod cli_names;
mod collecting;
mod compose;
mod containers;
mod credentials;
mod emulated;
mod endings;
mod engines;
mod exec;
mod exhaustion;
mod exposure;
mod faults;
mod files;
mod git_inside;
mod git_rounds;
mod hosts;
mod images;
mod inheriting;
mod inside;
mod interrupting;
mod isolation;
mod keeping;
mod killing;
mod kubernetes;
mod layers;
mod lifecycle;
mod limits;
mod machines;
mod members;
mod model;
mod multipass;
mod network;
mod omissions;
mod output;
mod processes;
mod pulling;
mod refusals;
mod resuming;
mod root_inside;
mod settings;
mod sharing_state;
mod shells;
mod snapshots;
mod ssh;
mod state;
mod syncing;
mod tools;
mod transfer;
mod workspace;

use crate::harness::Case;
use crate::harness::role::Role;

pub fn role(name: &str) -> Option<Role> {
    [faults::CALLER, interrupting::CALLER, exhaustion::STARVED, images::DETACHER]
        .iter()
        .find(|role| role.0 == name)
        .map(|role| role.1)
}

pub fn on_every_backend() -> Vec<Case> {
    let modules = [
        accounts::cases,
        applying::cases,
        audit::cases,
        cancelling::cases,
        collecting::cases,
        inheriting::cases,
        pulling::cases,
        background::cases,
        caps::cases,
        changes::cases,
        credentials::cases,
        emulated::cases,
        endings::cases,
        exposure::cases,
        sharing_state::cases,
        exec::cases,
        files::cases,
        git_inside::cases,
        git_rounds::cases,
        inside::cases,
        isolation::cases,
        killing::cases,
        layers::cases,
        lifecycle::cases,
        root_inside::cases,
        settings::cases,
        limits::cases,
        members::cases,
        network::cases,
        omissions::cases,
        output::cases,
        processes::cases,
        refusals::cases,
        resuming::cases,
        syncing::cases,
        shells::cases,
        snapshots::cases,
        tools::cases,
        transfer::cases,
        workspace::cases,
    ];
    modules.iter().flat_map(|cases| cases()).collect()
}

pub fn only_on(backend: &str) -> Vec<Case> {
    let modules: &[fn() -> Vec<Case>] = match backend {
        "podman" | "docker" => {
            &[containers::cases, images::cases, faults::cases, interrupting::cases, model::cases]
        }
        "namespace" | "bwrap" => {
            &[exhaustion::cases, faults::cases, interrupting::cases, model::cases]
        }
        "compose-ssh" => &[ssh::cases, compose::cases],
        "vm-packer" => &[ssh::cases, machines::cases],
        "multipass" => &[multipass::cases],
        "kubernetes" => &[kubernetes::cases],
        _ => &[],
    };
    modules.iter().flat_map(|cases| cases()).collect()
}

pub fn once() -> Vec<Case> {
    [cli::cases, cli_names::cases, engines::cases, hosts::cases, keeping::cases, state::cases]
        .iter()
        .flat_map(|cases| cases())
        .collect()
}
