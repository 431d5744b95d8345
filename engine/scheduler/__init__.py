"""Which requests run on an engine now. docs/architecture.md states the invariants."""
