# A folder is one policy, so each team can own a file. This one is the platform team's.

# Clients that match no profile reach nothing.
allow: []

# No profile reaches these, whatever its own file says.
deny:
  - host: uploads.example.com
    reason: Anyone can read what is put there

profiles:
  # Only for others to extend. Find your own mirrors' hosts with `sandgate run --observe`.
  base:
    allow:
      - mirror.example.com:443
      - git.example.com:443

tests:
  - deny: [mirror.example.com]
  - profile: base
    deny: [uploads.example.com]
