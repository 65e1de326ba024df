"""The public functions. Only they choose between this machine and a remote target."""
