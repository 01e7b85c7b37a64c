fn main() -> std::process::ExitCode {
    sandgate::main()
}
