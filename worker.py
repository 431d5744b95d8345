"""Vast.ai's entry point: its start script runs `python -m worker`. Requests go through handler.py."""

from stoker.commands.vast import START_SCRIPT, command

if __name__ == "__main__":
    command(obj=START_SCRIPT)
