# All the files in a folder form one policy, so each team can own a file. This file belongs to the
# platform team.

# Clients that match no other profile are denied everything.
allow: []

# These hosts are denied for every profile, whatever the other files allow.
deny:
  - host: uploads.example.com
    reason: Anyone can read what is put there

profiles:
  # This profile exists for others to extend. To find the hosts of your own mirrors, use
  # `sandgate run --observe`.
  base:
    allow:
      - mirror.example.com:443
      - git.example.com:443

tests:
  - deny: [mirror.example.com]
  - profile: base
    deny: [uploads.example.com]
