"""The types of a request and its answer, and HTTP to an engine."""
