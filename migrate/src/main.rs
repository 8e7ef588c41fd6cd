use std::process::ExitCode;

fn main() -> ExitCode {
    ferry_migrate::run(std::env::args_os())
}
