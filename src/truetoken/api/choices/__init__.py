"""The format with `choices`, which OpenAI's routes and Megatron's share."""
