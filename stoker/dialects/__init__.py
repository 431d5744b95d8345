"""The APIs that Stoker speaks besides OpenAI's, each translated to and from a completions job.

Every job passes `settings` and `errors`, so they stay light; a translator is imported by its first job.
"""
