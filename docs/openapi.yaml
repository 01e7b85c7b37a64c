openapi: 3.1.0
info:
  title: sandgate admin API
  version: "1"
  description: >-
    Health checks, metrics, policy reloads and sandbox registration for `sandgate serve`, on its
    --admin address. Every GET route also accepts HEAD. An unknown route gets 404, and an unsupported
    method gets 405 with an Allow header. Later versions may add routes, fields and enum values, so
    clients should ignore those that they do not know.
servers:
  - url: http://127.0.0.1:9128

x-content:
  text: &text
    text/plain: {schema: {type: string}}
  problem: &problem
    application/json: {schema: {$ref: "#/components/schemas/Problem"}}
  sandbox: &sandbox
    application/json: {schema: {$ref: "#/components/schemas/Sandbox"}}
  change: &change
    application/json: {schema: {$ref: "#/components/schemas/PolicyChange"}}

paths:
  /metrics:
    get:
      summary: Get the metrics
      responses:
        "200": {description: The metrics in the Prometheus text format., content: *text}
  /healthz:
    get:
      summary: Check that the process is alive
      responses:
        "200": {description: The process is running., content: *text}
  /readyz:
    get:
      summary: Check that the proxy is ready for traffic
      responses:
        "200": {description: A policy that passed the self-test is in force., content: *text}
        "503": {description: "The proxy is not ready. The body is its state, as in /v1/status.", content: *text}
  /v1/status:
    get:
      summary: Get the proxy's state, its policy revision, and the last reload and self-test
      responses:
        "200":
          description: The proxy's status.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Status"}}
  /v1/reload:
    post:
      summary: Reload the policy now, and wait until it is applied or rejected
      security: [{token: []}]
      responses:
        "200": {description: The new policy is in force., content: *change}
        "422": {description: "The new policy was rejected. The last good policy stays in force.", content: *change}
        "401": {description: "The bearer token is missing or wrong.", content: *problem}
        "403": {description: "The route is disabled, because the proxy was started without --admin-token-file.", content: *problem}
        "409": {description: "The proxy was started without a policy, so there is nothing to reload.", content: *problem}
        "503": {description: "The proxy is starting or draining, cannot read its token file, or did not finish the reload in 90 seconds.", content: *problem}
  /v1/sandboxes:
    get:
      summary: List the registered sandboxes
      security: [{token: []}]
      responses:
        "200":
          description: The sandboxes, sorted by id.
          content:
            application/json:
              schema:
                type: object
                required: [sandboxes]
                properties:
                  sandboxes: {type: array, items: {$ref: "#/components/schemas/Sandbox"}}
        "401": {description: "The bearer token is missing or wrong.", content: *problem}
        "403": {description: "The route is disabled, because the proxy was started without --admin-token-file.", content: *problem}
        "503": {description: "The proxy cannot read its token file.", content: *problem}
  /v1/sandboxes/{id}:
    parameters:
      - {name: id, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}}
    get:
      summary: Get one sandbox
      security: [{token: []}]
      responses:
        "200": {description: The sandbox., content: *sandbox}
        "401": {description: "The bearer token is missing or wrong.", content: *problem}
        "403": {description: "The route is disabled, because the proxy was started without --admin-token-file.", content: *problem}
        "404": {description: "No sandbox has that id.", content: *problem}
        "503": {description: "The proxy cannot read its token file.", content: *problem}
    put:
      summary: Register a sandbox, or renew or replace the one with this id
      description: >-
        Sending the same profile and the same namespace or address again renews the sandbox: only its
        expiry time changes. Any other change replaces the sandbox and closes its connections. For a
        new namespace, the response comes after the self-test has passed from inside it.
      security: [{token: []}]
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: "#/components/schemas/Registration"}}
      responses:
        "200": {description: The existing sandbox was renewed or replaced., content: *sandbox}
        "201": {description: A new sandbox was registered., content: *sandbox}
        "400": {description: "The id or the request body is not valid.", content: *problem}
        "401": {description: "The bearer token is missing or wrong.", content: *problem}
        "403": {description: "The route is disabled, because the proxy was started without --admin-token-file.", content: *problem}
        "409": {description: "Another sandbox already has this namespace or address.", content: *problem}
        "413": {description: "The request body is larger than 16 KiB.", content: *problem}
        "422": {description: "The profile is not in the policy, or the namespace cannot be used.", content: *problem}
        "500": {description: "The registration could not be saved in --state-dir, so nothing has changed.", content: *problem}
        "503": {description: "The proxy is starting or draining, or cannot read its token file.", content: *problem}
    delete:
      summary: Remove a sandbox, and close its connections
      security: [{token: []}]
      responses:
        "204": {description: The sandbox was removed.}
        "401": {description: "The bearer token is missing or wrong.", content: *problem}
        "403": {description: "The route is disabled, because the proxy was started without --admin-token-file.", content: *problem}
        "404": {description: "No sandbox has that id.", content: *problem}
        "500": {description: "The sandbox has no access, but its removal is not saved in --state-dir, so a restart could restore it. The proxy keeps trying. Repeat the request until it gets 404.", content: *problem}
        "503": {description: "The proxy cannot read its token file.", content: *problem}

components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: The content of the file that --admin-token-file names.}
  schemas:
    Id: {type: string, pattern: "^[A-Za-z0-9][A-Za-z0-9_.:@-]{0,252}$"}
    Problem:
      type: object
      required: [error]
      properties:
        error: {type: string, description: "What went wrong, and how to fix it. The wording may change between versions."}
    Registration:
      type: object
      description: Give exactly one of `netns` and `client`.
      required: [profile]
      oneOf: [{required: [netns]}, {required: [client]}]
      additionalProperties: false
      properties:
        profile: {type: string, description: The policy profile that applies to the sandbox.}
        netns: {type: string, description: The path of the sandbox's network namespace., pattern: ^/, examples: [/run/netns/job-81, /proc/4242/ns/net]}
        client: {type: string, description: The IP address that the sandbox connects from., examples: [10.20.0.7]}
        ttl: {type: string, description: The time until the sandbox is removed. By default it does not expire., examples: [90s, 1h]}
    Sandbox:
      type: object
      required: [id, profile, state]
      properties:
        id: {$ref: "#/components/schemas/Id"}
        profile: {type: string}
        netns: {type: string}
        client: {type: string}
        expires: {type: string, format: date-time}
        state:
          enum: [attaching, active, cut_off, unknown_profile]
          description: >-
            `attaching`: the proxy is still setting the sandbox up. `cut_off`: its namespace failed a
            check, and has no access until it passes one. `unknown_profile`: its profile is no longer
            in the policy, so every request is denied.
        proxy: {type: string, description: The proxy's URL inside the namespace.}
        error: {type: string, description: The reason for the state `cut_off` or `unknown_profile`.}
    PolicyChange:
      type: object
      required: [result, in_force]
      properties:
        time: {type: string, format: date-time}
        result: {enum: [applied, rejected]}
        revision: {type: string, description: The revision that was loaded.}
        in_force: {type: string, description: The revision that is in force after this reload.}
        error: {type: string, description: Why the policy was rejected.}
        warnings: {type: array, items: {type: string}}
    Selftest:
      type: object
      required: [time, result, stage, revision, probes]
      properties:
        time: {type: string, format: date-time}
        result: {enum: [pass, fail]}
        stage: {enum: [candidate, live, periodic]}
        revision: {type: string}
        probes: {type: integer, description: The number of probes that were sent.}
        failed: {type: array, description: The first ten failures., items: {type: string}}
        not_enforcing: {type: array, description: The profiles that are in observe mode., items: {type: string}}
    Status:
      type: object
      required: [version, state, revision, listeners, firewall, last_reload, last_selftest]
      properties:
        version: {type: string}
        state:
          enum: [starting, restoring, ready, halted, audit_unavailable, firewall_unverified, draining]
          description: >-
            `starting`: no policy is in force yet. `restoring`: the namespaces that were saved in
            --state-dir are being attached again. `halted`: a self-test probe that should have been
            denied got through, so all traffic is refused. `audit_unavailable`: the audit log is
            required and cannot be written. `firewall_unverified`: the firewall of --sidecar or
            --gateway has not passed its probes. `draining`: the proxy is shutting down.
        revision: {type: [string, "null"], description: The revision in force. It is null while the proxy is starting.}
        listeners: {type: array, description: The addresses of --listen., items: {type: string}}
        firewall:
          type: object
          required: [mode, verified, detail]
          properties:
            mode: {enum: [none, sidecar, gateway]}
            verified: {type: [boolean, "null"], description: Whether the firewall passed its probes. It is null when the mode is `none`.}
            detail: {type: string}
        last_reload: {oneOf: [{$ref: "#/components/schemas/PolicyChange"}, {type: "null"}]}
        last_selftest: {oneOf: [{$ref: "#/components/schemas/Selftest"}, {type: "null"}]}
