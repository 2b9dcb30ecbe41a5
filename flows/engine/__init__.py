"""The job engine: list, plan, run, resume and summarize."""
