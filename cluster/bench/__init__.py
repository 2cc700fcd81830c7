"""Speed workloads for any OpenAI-compatible server."""
