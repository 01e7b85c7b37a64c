# `sandgate-check` builds sandgate from source. `sandgate-check-system` uses the installed binary.
- id: sandgate-check
  name: sandgate check
  description: Load, lint and test an egress policy.
  language: rust
  entry: sandgate check
  args: [--strict, policy]
  # The files in a folder form one policy, so the hook checks the whole folder. It always runs,
  # because deleting a file also changes the policy.
  pass_filenames: false
  always_run: true
- id: sandgate-check-system
  name: sandgate check
  description: Load, lint and test an egress policy.
  language: system
  entry: sandgate check
  args: [--strict, policy]
  pass_filenames: false
  always_run: true
