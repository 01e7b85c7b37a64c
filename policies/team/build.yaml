# The profile for builds and tests, which the proxy recognises by their source addresses.

profiles:
  build:
    extends: [base]
    clients: [10.20.0.0/16]
    limits: {connections: 256, upload: 1GiB/h}
    allow:
      - "*.cdn.example.com"
      - git.example.com:22
      - host: fixtures.corp.example:5432
        networks: [10.1.0.0/24]           # without this, the name may resolve only to public addresses
        reason: The database of the integration tests

tests:
  - profile: build
    allow: [mirror.example.com, eu.cdn.example.com, "git.example.com:22"]
    deny: [cdn.example.com, uploads.example.com]
