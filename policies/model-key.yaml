# Lets a sandbox call a model's API. The proxy adds the key, so the sandbox never sees it and
# cannot substitute its own:
#
#   LLM_API_KEY=… sandgate run --policy model-key.yaml -- python3 agent.py

allow:
  - host: llm.example.com:443
    methods: [POST]
    paths: [/v1/messages, /v1/chat/completions]   # excludes paths that store files or create keys
    inject: {header: Authorization, value: "Bearer {secret}", secret: llm}

secrets:
  llm: {env: LLM_API_KEY}

tests:
  - allow: ["POST https://llm.example.com/v1/messages"]
    deny: ["POST https://llm.example.com/v1/files", "GET https://llm.example.com/v1/messages"]
