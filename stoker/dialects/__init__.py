"""The APIs besides OpenAI's. Each is translated to a completions job, and imported on first use."""
