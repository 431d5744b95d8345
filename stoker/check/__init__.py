"""`stoker check`: what a worker would do with these settings, found out without doing it."""
