# Agents, which get this profile from a token or from the admin API.

profiles:
  agents:
    extends: [base]
    limits: {connections: 32, rate: 20/s, upload: 50MiB/h}
    allow:
      - llm.example.com:443
    deny:
      - git.example.com                   # takes back what `base` allows

tests:
  - profile: agents
    allow: [llm.example.com, mirror.example.com]
    deny: [git.example.com]
