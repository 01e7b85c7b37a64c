# A first policy. Whatever it does not list is denied, logged and counted.
# Edit it while the proxy runs: a change is tested and in force within a second.

allow:
  - example.com          # ports 80 and 443
  - "*.example.org"      # every name below example.org, but not example.org itself

deny:                    # deny wins over allow
  - uploads.example.org

# A change that breaks one of these is rejected, and the last good policy stays.
tests:
  - allow: [cdn.example.org]
    deny: [example.net, uploads.example.org, "example.com:22"]
