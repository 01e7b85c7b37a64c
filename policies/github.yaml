# Cloning from GitHub over HTTPS and SSH, its API, and downloads of sources and releases.
#
# A sandbox that has credentials, even its own, can push to any repository there. The `upload`
# limit bounds what can leave that way.

allow:
  - github.com:443
  - api.github.com:443
  - codeload.github.com:443               # source archives
  # Exact names, since anyone can get one below githubusercontent.com.
  - raw.githubusercontent.com:443
  - objects.githubusercontent.com:443
  - release-assets.githubusercontent.com:443

  - github.com:22
  - host: ssh.github.com:443
    protocol: tcp                         # port 443 would otherwise have to carry TLS
    reason: SSH for networks that block port 22

profiles:
  default:
    limits: {upload: 200MiB/h}

tests:
  - allow: [github.com, "github.com:22", raw.githubusercontent.com]
    deny: [gist.github.com, uploads.github.com, "github.com:80", someone.github.io]
