# Makes the proxy read its policy from a Git repository instead of the mounted folder:
#
#   POLICY_GIT=https://git.example.com/egress.git docker compose -f compose.yaml -f compose.git.yaml up -d

services:
  sandgate:
    command: [serve]
    environment:
      SANDGATE_POLICY_GIT: ${POLICY_GIT:?set POLICY_GIT to the URL of the policy's Git repository}
      SANDGATE_GIT_INTERVAL: ${GIT_INTERVAL:-30s}
