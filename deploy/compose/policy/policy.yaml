# You can edit this file while the proxy runs. It tests and applies a change within a second.

allow:
  - example.com

tests:
  - {allow: [example.com], deny: [example.net]}
