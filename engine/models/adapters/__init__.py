"""LoRA adapters: finding one, checking it against its base model, and converting a PEFT folder to GGUF.

An adapter that is applied wrongly still loads and answers. So whatever is not known to give peft's own
numbers is refused, by its name. The checks read only headers, and need no numpy.
"""
