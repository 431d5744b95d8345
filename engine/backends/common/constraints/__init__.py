"""Holds an answer to a schema or a grammar on llama.cpp and Ollama, or refuses the request beforehand."""
