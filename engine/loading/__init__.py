"""Models and adapters that are loaded when a request needs them, and unloaded to make room."""
