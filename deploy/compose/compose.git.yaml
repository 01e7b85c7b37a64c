# Follows a repository in place of the mounted folder:
#
#   POLICY_GIT=https://git.example.com/egress.git docker compose -f compose.yaml -f compose.git.yaml up -d

services:
  sandgate:
    command: [serve]
    environment:
      SANDGATE_POLICY_GIT: ${POLICY_GIT:?the URL of the policy's repository}
      SANDGATE_GIT_INTERVAL: ${GIT_INTERVAL:-30s}
