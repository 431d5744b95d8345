"""The way from a job to a running engine, and back."""
