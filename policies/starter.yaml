# A first policy. The proxy denies, logs and counts whatever is not listed here.
# You can edit it while the proxy runs. A change is tested and applied within a second.

allow:
  - example.com          # ports 80 and 443
  - "*.example.org"      # every subdomain of example.org, but not example.org itself

deny:                    # a deny rule overrides any allow rule
  - uploads.example.org

# The proxy rejects a change that fails one of these tests, and keeps the last good policy.
tests:
  - allow: [cdn.example.org]
    deny: [example.net, uploads.example.org, "example.com:22"]
