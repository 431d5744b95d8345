"""How llama.cpp keeps prefixes: one that several requests share is computed once, and copied to their slots.

Nothing here decides when a request runs. The scheduler has given each its turn already.
"""

from engine.backends.llamacpp.prefixes.prefill import SharedPrefixes

__all__ = ["SharedPrefixes"]
