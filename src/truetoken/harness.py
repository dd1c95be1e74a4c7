"""A model class for lm-evaluation-harness, which runs in the harness's own process.

Importing this module registers the model `truetoken`. `python -m truetoken.harness` is the
harness's command line with that done.
"""

import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from truetoken import LLM, InvalidRequestError, TruetokenWarning
from truetoken.config import DEFAULT_MODEL
from truetoken.errors import MissingExtraError

try:
    import lm_eval.models  # noqa: F401  (it lists its own models only while none is registered)
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import simple_parse_args_string
except ImportError:
    raise MissingExtraError.naming("eval", "this needs lm-evaluation-harness") from None

__all__ = ["TruetokenLM"]

_logger = logging.getLogger("lm_eval")  # the one that the harness prints
_DEFAULT_DEVICE = "cuda:0"  # what its command line says whenever --device is left out
_REQUESTS_AT_ONCE = 4096  # their results, tokens and all, are in memory together
_DOCUMENTS_AT_ONCE = 64


class TruetokenLM(LM):  # type: ignore[misc]
    """`pretrained` is an `LLM`, or a model to load with the other keywords, which are `LLM`'s.

    The named keywords mean what they do for the harness's `hf` model. The engine batches by
    itself, so a batch size changes nothing.
    """

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: dict[str, Any] | None = None
    ) -> "TruetokenLM":
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> "TruetokenLM":
        """A device in `model_args` is meant as written, and replaces the command line's default."""
        more = {key: value for key, value in (additional_config or {}).items() if value is not None}
        if "device" in arg_dict and more.get("device") in (_DEFAULT_DEVICE, arg_dict["device"]):
            del more["device"]
        if arg_dict.get("device") == _DEFAULT_DEVICE:
            arg_dict = {**arg_dict, "device": "cuda"}
        return cls(**arg_dict, **more)

    def __init__(
        self,
        pretrained: str | LLM = DEFAULT_MODEL,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        chat_template_args: dict[str, Any] | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if max_length is not None:
            settings["max_model_len"] = max_length
        if isinstance(pretrained, LLM):
            if settings:
                raise TypeError(f"{', '.join(settings)} cannot change an LLM that is loaded")
            self.llm = pretrained
        else:
            if device == _DEFAULT_DEVICE:
                _logger.info("truetoken runs on the CPU; for a GPU, say --device cuda")
            device = "cpu" if device in (None, _DEFAULT_DEVICE) else device
            self.llm = LLM(settings.pop("model", pretrained), device=str(device), **settings)
        if self.llm.kind == "masked":
            raise InvalidRequestError("a masked model gives no likelihoods that the tasks can use")
        self._max_gen_toks, self._add_bos_token = max_gen_toks, add_bos_token
        self._start_token = "harness" if prefix_token_id is None else prefix_token_id
        self._think_end_token = think_end_token
        self._template_kwargs = chat_template_args

    @property
    def max_length(self) -> int:
        return self.llm.max_model_len

    @property
    def tokenizer_name(self) -> str:
        return self.llm.fingerprint

    def get_model_info(self) -> dict[str, Any]:
        """The harness records this with its results."""
        return {"system_fingerprint": self.llm.fingerprint}

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            message = "a template cannot be chosen by name; give its source as chat_template"
            raise InvalidRequestError(message, "chat_template")
        return self.llm.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.llm.render_chat(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            chat_template_kwargs=self._template_kwargs,
        )

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        found: dict[tuple[str, str], tuple[float, bool]] = {}
        for start in range(0, len(requests), _REQUESTS_AT_ONCE):
            # By what differs between calls, and then by context.
            calls = defaultdict[Any, dict[str, list[str]]](dict)
            part = requests[start : start + _REQUESTS_AT_ONCE]
            for context, text in dict.fromkeys(request.args for request in part):
                if text:
                    first = "harness" if context else self._start_token
                    calls[self._adds_special_tokens(context), first].setdefault(context, []).append(
                        text
                    )
                else:
                    found[context, text] = 0.0, True
            for (adds, start_token), questions in calls.items():
                with warnings.catch_warnings():  # a task chooses its own delimiter
                    warnings.filterwarnings("ignore", ".*joined with no space", TruetokenWarning)
                    rows = self.llm.score_choices(
                        questions.items(),
                        add_special_tokens=adds,
                        start_token=start_token,
                        truncate_prompt_tokens=-1,
                    )
                for context, scores in zip(questions, rows, strict=True):
                    for score in scores:
                        found[context, score.text] = result = score.logprob, score.is_greedy
                        self.cache_hook.add_partial("loglikelihood", (context, score.text), result)
        return [found[request.args] for request in requests]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        results = []
        for start in range(0, len(requests), _DOCUMENTS_AT_ONCE):
            texts = [request.args[0] for request in requests[start : start + _DOCUMENTS_AT_ONCE]]
            scores = self.llm.score(
                "", filter(None, texts), window=self.max_length, start_token=self._start_token
            )
            logprobs = {score.text: score.logprob for score in scores}
            for text in texts:
                results.append(logprobs.get(text, 0.0))
                self.cache_hook.add_partial("loglikelihood_rolling", (text,), results[-1])
        return results

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        groups = defaultdict[tuple[str, bool | None], list[int]](list)
        for index, request in enumerate(requests):
            context, settings = request.args
            groups[repr(settings), self._adds_special_tokens(context)].append(index)
        results = [""] * len(requests)
        for (_, adds), indices in groups.items():
            options = dict(normalize_gen_kwargs(requests[indices[0]].args[1], self._max_gen_toks))
            stops = [stop for stop in options.pop("until") if stop]
            most = options.pop("max_gen_toks")
            if not options.pop("do_sample"):
                options["temperature"] = 0
            options.setdefault("temperature", 1)
            is_shared = self.llm.kind == "decoder"
            completions = self.llm.generate(
                [requests[index].args[0] for index in indices],
                max_tokens=most,
                stop=None if self._think_end_token else stops,  # they may occur in the thinking
                add_special_tokens=adds,
                truncate_prompt_tokens=max(self.max_length - most * is_shared, 1),
                **options,
            )
            for index, completion in zip(indices, completions, strict=True):
                text = postprocess_generated_text(completion.text, stops, self._think_end_token)
                results[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return results

    def _adds_special_tokens(self, context: str) -> bool | None:
        """A rendered chat has its BOS already."""
        bos = self.llm.special_tokens.get("bos_token")
        return False if bos and context.startswith(bos) else self._add_bos_token


register_model("truetoken")(TruetokenLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
