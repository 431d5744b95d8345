"""How much work a worker gets from one GPU, beside the bare llama-server.

`loads` are played to `servers`, on a card that is `simulated` or `real`, and `report` judges the times.
"""
