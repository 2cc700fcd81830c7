"""gpt-oss's format. A reply is a run of messages, each with a header that says what it is."""
