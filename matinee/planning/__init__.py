"""Dynamic programming on known MDPs. Import from the submodules: this one is empty so that the CLI starts fast."""
