"""The resumable jobs. Each has a module named for its command, and helpers with that prefix."""
