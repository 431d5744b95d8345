"""A user's folder: its handler, its files and its endpoint's shape, and how it gets into a container."""
