# The profile for agents. A token or the admin API assigns it to a sandbox.

profiles:
  agents:
    extends: [base]
    limits: {connections: 32, rate: 20/s, upload: 50MiB/h}
    allow:
      - llm.example.com:443
    deny:
      - git.example.com                   # overrides the rule inherited from `base`

tests:
  - profile: agents
    allow: [llm.example.com, mirror.example.com]
    deny: [git.example.com]
