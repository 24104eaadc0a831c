"""The OpenAI and Anthropic clients behind a `ResponseCache`, and those providers' own prompt caching."""
