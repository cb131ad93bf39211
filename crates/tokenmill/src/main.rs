fn main() -> std::process::ExitCode {
    tokenmill::run(std::env::args_os()).into()
}
