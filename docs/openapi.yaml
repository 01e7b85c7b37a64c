openapi: 3.1.0
info:
  title: sandgate admin API
  version: "1"
  description: Later versions may add routes, fields and values.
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
      summary: Prometheus metrics
      responses:
        "200": {description: The metrics., content: *text}
  /healthz:
    get:
      summary: Whether the process serves
      responses:
        "200": {description: It does., content: *text}
  /readyz:
    get:
      summary: Whether a policy that passed its self-test is in force
      responses:
        "200": {description: One is., content: *text}
        "503": {description: "The proxy is starting, halted or draining, lacks a log that it requires, or fails its firewall probes.", content: *text}
  /v1/status:
    get:
      summary: The version, the revision, and the last reload and self-test
      responses:
        "200":
          description: The status.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Status"}}
  /v1/reload:
    post:
      summary: Load the policy now, and wait until it is applied or rejected
      security: [{token: []}]
      responses:
        "200": {description: It is applied., content: *change}
        "422": {description: "It is rejected, and the last good policy stays.", content: *change}
        "401": {description: "The bearer token is missing or wrong.", content: *problem}
        "403": {description: "The proxy has no --admin-token-file.", content: *problem}
        "409": {description: "It conflicts with the state of the proxy.", content: *problem}
        "503": {description: "The proxy is starting or draining, or cannot answer yet.", content: *problem}
  /v1/sandboxes:
    get:
      summary: List the registered sandboxes
      security: [{token: []}]
      responses:
        "200":
          description: The sandboxes, by id.
          content:
            application/json:
              schema:
                type: object
                required: [sandboxes]
                properties:
                  sandboxes: {type: array, items: {$ref: "#/components/schemas/Sandbox"}}
        "401": {description: "The bearer token is missing or wrong.", content: *problem}
        "403": {description: "The proxy has no --admin-token-file.", content: *problem}
  /v1/sandboxes/{id}:
    parameters:
      - {name: id, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}}
    get:
      summary: Show one sandbox
      security: [{token: []}]
      responses:
        "200": {description: The sandbox., content: *sandbox}
        "401": {description: "The bearer token is missing or wrong.", content: *problem}
        "403": {description: "The proxy has no --admin-token-file.", content: *problem}
        "404": {description: "No sandbox has that id.", content: *problem}
    put:
      summary: Register a sandbox, or renew or replace the one with this id
      description: With a namespace, it answers once the self-test has passed from inside it.
      security: [{token: []}]
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: "#/components/schemas/Registration"}}
      responses:
        "200": {description: It is renewed or replaced., content: *sandbox}
        "201": {description: It is registered., content: *sandbox}
        "400": {description: "The request is malformed.", content: *problem}
        "401": {description: "The bearer token is missing or wrong.", content: *problem}
        "403": {description: "The proxy has no --admin-token-file.", content: *problem}
        "409": {description: "It conflicts with the state of the proxy.", content: *problem}
        "413": {description: "The body is over 16 KiB.", content: *problem}
        "422": {description: "The profile is unknown, or the namespace cannot be used.", content: *problem}
        "500": {description: "The change could not be saved.", content: *problem}
        "503": {description: "The proxy is starting or draining, or cannot answer yet.", content: *problem}
    delete:
      summary: Remove a sandbox, and cut its connections
      security: [{token: []}]
      responses:
        "204": {description: It is removed.}
        "401": {description: "The bearer token is missing or wrong.", content: *problem}
        "403": {description: "The proxy has no --admin-token-file.", content: *problem}
        "404": {description: "No sandbox has that id.", content: *problem}
        "500": {description: "The change could not be saved.", content: *problem}

components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: The content of --admin-token-file.}
  schemas:
    Id: {type: string, pattern: "^[A-Za-z0-9][A-Za-z0-9_.:@-]{0,252}$"}
    Problem:
      type: object
      required: [error]
      properties:
        error: {type: string, description: "The cause, and the fix."}
    Registration:
      type: object
      required: [profile]
      oneOf: [{required: [netns]}, {required: [client]}]
      additionalProperties: false
      properties:
        profile: {type: string}
        netns: {type: string, pattern: ^/, examples: [/run/netns/job-81, /proc/4242/ns/net]}
        client: {type: string, examples: [10.20.0.7]}
        ttl: {type: string, examples: [90s, 1h]}
    Sandbox:
      type: object
      required: [id, profile, state]
      properties:
        id: {$ref: "#/components/schemas/Id"}
        profile: {type: string}
        netns: {type: string}
        client: {type: string}
        expires: {type: string, format: date-time}
        state: {enum: [attaching, active, cut_off, unknown_profile]}
        proxy: {type: string, description: The proxy's URL inside the namespace.}
        error: {type: string, description: Why it is cut off or has no profile.}
    PolicyChange:
      type: object
      required: [result, in_force]
      properties:
        time: {type: string, format: date-time}
        result: {enum: [applied, rejected]}
        revision: {type: string}
        in_force: {type: string}
        error: {type: string}
        warnings: {type: array, items: {type: string}}
    Selftest:
      type: object
      required: [time, result, stage, revision, probes]
      properties:
        time: {type: string, format: date-time}
        result: {enum: [pass, fail]}
        stage: {enum: [candidate, live, periodic]}
        revision: {type: string}
        probes: {type: integer}
        failed: {type: array, items: {type: string}}
        not_enforcing: {type: array, items: {type: string}}
    Status:
      type: object
      required: [version, state, revision, listeners, firewall, last_reload, last_selftest]
      properties:
        version: {type: string}
        state: {enum: [starting, ready, halted, audit_unavailable, firewall_unverified, draining]}
        revision: {type: [string, "null"]}
        listeners: {type: array, items: {type: string}}
        firewall:
          type: object
          required: [mode, verified, detail]
          properties:
            mode: {enum: [none, sidecar, gateway]}
            verified: {type: [boolean, "null"], description: It is null if no firewall is tested.}
            detail: {type: string}
        last_reload: {oneOf: [{$ref: "#/components/schemas/PolicyChange"}, {type: "null"}]}
        last_selftest: {oneOf: [{$ref: "#/components/schemas/Selftest"}, {type: "null"}]}
