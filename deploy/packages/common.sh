# shellcheck shell=bash disable=SC2034
# What the build scripts share. It reads their flags, and then enters the repository's root.

fail() {
    echo "${0##*/}: $*" >&2
    exit 2
}

require_programs() {
    for program; do
        command -v "${program%%:*}" >/dev/null || fail "${program%%:*} is missing: install ${program##*:}"
    done
}

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
profile=dist binary='' out=$root/target/packages
while (($#)); do
    case $1 in
    -h | --help) sed -n '2,/^[^#]/s/^# \?//p' "$0" && exit ;;
    --profile) profile=${2:-} ;;
    --binary) binary=$(realpath -m -- "${2:-.}") ;;
    --out) out=$(realpath -m -- "${2:-.}") ;;
    *) fail "unknown argument $1: see --help" ;;
    esac
    [[ -n ${2:-} ]] || fail "$1 needs a value: see --help"
    shift 2
done

require_programs "cargo:a Rust toolchain" jq strip:binutils
umask 022
cd "$root" || exit
mkdir -p "$out"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Runs a cargo command that builds the binary, and prints the path that cargo reports for it.
cargo_binary() {
    cargo "$1" --locked --profile "$profile" --bin sandgate --message-format json-render-diagnostics "${@:2}" |
        jq -r 'select(.executable != null and .target.name == "sandgate") | .executable'
}

# Prints the licence and notice files of each crate that is compiled into the binary.
crate_licences() {
    local crates host
    host=$(rustc -vV | sed -n 's/^host: //p')
    crates=$(cargo tree --locked --edges normal,no-proc-macro --prefix none | cut -d' ' -f1,2)
    cargo metadata --locked --format-version 1 --filter-platform "$host" |
        jq -r --arg crates "$crates" '.packages[] | "\(.name) v\(.version)" as $name
            | select(.source != null and ($name | IN($crates | split("\n")[])))
            | "\(.manifest_path | rtrimstr("/Cargo.toml"))\t\($name): \(.license)"' |
        while IFS=$'\t' read -r folder title; do
            printf '\n======== %s\n\n' "$title"
            find "$folder" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -print0 |
                LC_ALL=C sort -z | xargs -0r cat
        done
}
