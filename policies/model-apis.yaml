# Allows the common model APIs, over TLS only. Delete those that you do not use, because a sandbox
# that brings its own key can send data to its own account at any of them.

allow:
  - api.anthropic.com:443
  - api.openai.com:443
  - api.mistral.ai:443
  - generativelanguage.googleapis.com:443
  # This names one region, because a wildcard on amazonaws.com would match other customers' hosts.
  - bedrock-runtime.us-east-1.amazonaws.com:443

profiles:
  default:
    limits: {connections: 64, rate: 20/s}   # stops a runaway loop before it runs up a bill

tests:
  - allow: [api.anthropic.com, api.openai.com]
    deny: ["api.openai.com:80", storage.googleapis.com, s3.us-east-1.amazonaws.com]
