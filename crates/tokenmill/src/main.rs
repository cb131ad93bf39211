//! The `tokenmill` binary.

fn main() -> std::process::ExitCode {
    // Unlike its path, this link leads to the running program even after an upgrade has replaced
    // the file.
    text::set_worker_program(vec!["/proc/self/exe".into()]);
    tokenmill::run(std::env::args_os()).into()
}
