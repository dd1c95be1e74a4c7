"""The routes that vLLM has beside OpenAI's."""
