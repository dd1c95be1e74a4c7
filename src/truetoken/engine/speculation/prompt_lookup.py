"""Prompt lookup: drafts whatever followed the latest tokens when they last appeared."""

from collections.abc import Iterator

# For a match of at least so many tokens, how often its next token is right, before any evidence.
_PRIORS = {8: 0.85, 4: 0.6, 3: 0.4, 2: 0.2}
_PRIOR_WEIGHT = 3.0
_MEMORY = 0.95  # how much of the evidence is left after another trial
_NUM_CHARACTERS = 0x110000


class PromptLookup:
    """Drafts for one sequence. Each draft, used or not, is later compared with the real token."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that str.rfind does the searching
        self._evidence = dict.fromkeys(_PRIORS, (0.0, 0.0))  # hits and trials
        self._drafted: list[tuple[int, int]] = []  # the token, and the length of match behind it

    def drafts(self, tokens: list[int]) -> Iterator[tuple[int, float]]:
        """Yields draft tokens, each with its chance of being right if the earlier ones are."""
        self._learn(tokens[len(self._text) :])
        text = self._text
        for length in _PRIORS:
            if len(text) > length and (at := text.rfind(text[-length:], 0, -1)) >= 0:
                break
        else:
            return
        period = len(tokens) - at - length
        while True:
            token = tokens[len(tokens) - period + len(self._drafted) % period]
            kind = next(kind for kind in _PRIORS if length + len(self._drafted) >= kind)
            self._drafted.append((token, kind))
            hits, trials = self._evidence[kind]
            yield token, (hits + _PRIORS[kind] * _PRIOR_WEIGHT) / (trials + _PRIOR_WEIGHT)

    def _learn(self, new_tokens: list[int]) -> None:
        for (draft, kind), token in zip(self._drafted, new_tokens, strict=False):
            hits, trials = self._evidence[kind]
            self._evidence[kind] = (hits * _MEMORY + (draft == token), trials * _MEMORY + 1)
            if draft != token:
                break
        self._drafted = []
        self._text += "".join([chr(token % _NUM_CHARACTERS) for token in new_tokens])
