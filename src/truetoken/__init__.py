"""truetoken: true logprobs, the same bits every time, and no work done twice."""

__version__ = "0.1.0"
