"""Vast.ai serverless.

A request goes: gate (bounds) -> the SDK (signature, load, 429) -> model_server -> handler, and back.
"""
