"""Everything on one machine: under Docker Compose where an engine runs, or else under supervisord.

Both use the host's network and the same files in `home`, so addresses and data are the same.
"""
