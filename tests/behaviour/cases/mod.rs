mod audit;
mod cli;
mod exec;
mod files;
mod hosts;
mod inside;
mod isolation;
mod killing;
mod lifecycle;
mod output;
mod processes;
mod refusals;
mod state;
mod transfer;
mod workspace;

use crate::harness::Case;

pub fn on_every_backend() -> Vec<Case> {
    let modules = [
        audit::cases,
        exec::cases,
        files::cases,
        inside::cases,
        isolation::cases,
        killing::cases,
        lifecycle::cases,
        output::cases,
        processes::cases,
        refusals::cases,
        transfer::cases,
        workspace::cases,
    ];
    modules.iter().flat_map(|cases| cases()).collect()
}

pub fn once() -> Vec<Case> {
    [cli::cases, hosts::cases, state::cases].iter().flat_map(|cases| cases()).collect()
}
