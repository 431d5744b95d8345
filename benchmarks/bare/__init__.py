"""Stoker beside the bare engine: what it gains, and where it gains nothing."""
