"""RunPod's queue API on one machine. docs/dev-queue.md lists where it guesses or differs.

Callers reach `queue` through `client_api`; the workers of `processes` reach it through `worker_api`.
"""
