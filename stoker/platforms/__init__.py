"""The entry points. Each translates its callers to jobs for the same handler."""
