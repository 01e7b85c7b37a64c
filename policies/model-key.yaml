# Call a model's API with a key that the sandbox never sees, and that it cannot swap for its own:
#
#   LLM_API_KEY=… sandgate run --policy model-key.yaml -- python3 agent.py

allow:
  - host: llm.example.com:443
    methods: [POST]
    paths: [/v1/messages, /v1/chat/completions]   # and not those that store files or make keys
    inject: {header: Authorization, value: "Bearer {secret}", secret: llm}

secrets:
  llm: {env: LLM_API_KEY}

tests:
  - allow: ["POST https://llm.example.com/v1/messages"]
    deny: ["POST https://llm.example.com/v1/files", "GET https://llm.example.com/v1/messages"]
