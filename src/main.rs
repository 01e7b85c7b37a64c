//! The `sandgate` binary. All of its code is in the library, starting at the module `cli`.

fn main() -> std::process::ExitCode {
    sandgate::main()
}
