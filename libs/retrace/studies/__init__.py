"""The experiments of the FAINT paper, each one command."""
