"""What the HTTP server, the Vast.ai worker and the local queue share. Its modules load aiohttp."""
