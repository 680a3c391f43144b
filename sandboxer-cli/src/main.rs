//! The `sandboxer` command.

fn main() -> std::process::ExitCode {
    sandboxer_cli::main(std::env::args_os()).into()
}
