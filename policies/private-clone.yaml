# Lets a sandbox clone one private repository. It never sees the credential, and it cannot push:
#
#   GIT_TOKEN=… sandgate run --policy private-clone.yaml -- git clone https://git.example.com/example/private.git

allow:
  - host: git.example.com:443
    methods: [GET, POST]
    paths:
      - /example/private.git/info/refs
      - /example/private.git/git-upload-pack    # used to fetch; a push needs git-receive-pack
    inject: {basic: x-access-token, secret: git}

secrets:
  git: {env: GIT_TOKEN}

tests:
  - allow: ["POST https://git.example.com/example/private.git/git-upload-pack"]
    deny:
      - POST https://git.example.com/example/private.git/git-receive-pack
      - GET https://git.example.com/example/other.git/info/refs
