"""TGI's `/`, `/generate`, `/generate_stream` and `/info`."""
