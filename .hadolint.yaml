ignored:
  - DL3008 # The base is an argument, so no one version of a system package exists in all of them.
  - DL3013 # constraints.txt pins Python packages.
