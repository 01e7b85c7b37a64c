# Edit this while it runs: a change is tested and in force within a second.

allow:
  - example.com

tests:
  - {allow: [example.com], deny: [example.net]}
