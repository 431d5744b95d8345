"""The machine, and a child process on it."""
