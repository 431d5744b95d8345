"""Starting an engine, watching it, and starting it again."""
