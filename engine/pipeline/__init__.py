"""The stages of a request, from a checked job to its outputs. `stages.py` lists them in order."""
