#!/usr/bin/env bash
# Copies the few programs that the image needs, and their libraries, into an empty folder.
set -euo pipefail
image=$1

programs=(
    /usr/bin/git /usr/lib/git-core/git-remote-http # --policy-git
    /usr/bin/ssh /usr/bin/ssh-keygen /usr/bin/gpg  # SSH remotes, and --git-verify
    /usr/bin/sh /usr/bin/cat                       # git runs credential helpers in a shell
    /usr/bin/sleep                                 # the chart's test waits for the proxy
    /usr/sbin/nft                                  # the sidecar's init container
)

mkdir -p "$image"/{etc,home/sandgate,tmp,usr/{bin,lib,lib64,sbin},var/lib/dpkg/status.d}
for folder in bin lib lib64 sbin; do ln -s "usr/$folder" "$image/$folder"; done

mapfile -t libraries < <(ldd "${programs[@]}" | grep -o '[[:space:]]/[^ ]*' | tr -d '[:blank:]' | sort -u)
for file in "${programs[@]}" "${libraries[@]}" /etc/ssl/certs/ca-certificates.crt /etc/protocols; do
    install -D "$file" "$image$file"
done
install -D -t "$image/usr/lib" /usr/lib/*/libgcc_s.so.1
ln -s git-remote-http "$image/usr/lib/git-core/git-remote-https"
ln -s /usr/bin/git "$image/usr/lib/git-core/git"
ln -s git "$image/usr/bin/git-upload-pack"

# Each package's dpkg status is copied for vulnerability scanners, and its licence for distribution.
for file in "${programs[@]}" "${libraries[@]}"; do
    real=$(realpath "$file")
    dpkg --search "$real" 2>/dev/null || dpkg --search "${real#/usr}"
done | cut -d: -f1 | sort -u | while read -r package; do
    dpkg --status "$package" >"$image/var/lib/dpkg/status.d/$package"
    install -D -m 644 "/usr/share/doc/$package/copyright" "$image/usr/share/doc/$package/copyright"
done
cp -L /etc/os-release "$image/etc"

# ssh refuses to run as a user that has no name.
echo 'sandgate:x:65532:65532::/home/sandgate:/usr/bin/sh' >"$image/etc/passwd"
echo 'sandgate:x:65532:' >"$image/etc/group"
