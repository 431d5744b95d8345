"""An engine as a program: installing it, starting it, watching it, and saying why it failed."""
