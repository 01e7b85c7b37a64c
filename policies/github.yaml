# Allows cloning from GitHub over HTTPS and SSH, its API, and source and release downloads.
#
# A sandbox that has GitHub credentials, even ones that it brought itself, can push data to any
# repository that they give access to. The `upload` limit restricts how much it can send.

allow:
  - github.com:443
  - api.github.com:443
  - codeload.github.com:443               # source archives
  # These are exact names, because anyone can get a subdomain of githubusercontent.com.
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
