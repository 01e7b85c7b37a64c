# The first builds sandgate, and the second uses the one that is installed.
- id: sandgate-check
  name: sandgate check
  description: Load, lint and test an egress policy.
  language: rust
  entry: sandgate check
  args: [--strict, policy]
  # A folder is one policy, so it is checked whole, and also when a file is deleted from it.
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
