"""OpenAI's Responses. Nothing is stored, so each request brings the whole conversation."""
