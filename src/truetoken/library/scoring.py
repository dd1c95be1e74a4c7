"""The work of `LLM.score`, `score_choices`, `score_words`, `score_masked` and `fill_mask`."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from truetoken.errors import InvalidRequestError, field_names
from truetoken.library.calls import Inputs, LibraryCall
from truetoken.library.inputs import as_list, as_prompt, as_text, read_sources, with_own
from truetoken.library.results import Score, Token, alternative_of, score_of
from truetoken.library.words import WordScores, word_scores_of
from truetoken.measure.continuations import Scorer, ScoringRules
from truetoken.measure.masked import fill_mask_job, require_masked
from truetoken.measure.ordered import Job
from truetoken.measure.words import WordScorer, word_logprobs
from truetoken.service import Service
from truetoken.service.service import new_call_id

_AS_TEXT = {"continuations": "text"}


def score_questions(
    call: LibraryCall,
    service: Service,
    questions: Inputs,
    rules: ScoringRules,
    given: Mapping[str, Any],
) -> Any:
    """For each pair of a context and its continuations, a list of their scores."""
    with call.terms():
        scorer = Scorer(service, rules)
    bar = None
    if not questions.lazy:
        total = sum(len(x[1]) for x in questions.items if _is_pair(x) and isinstance(x[1], Sized))
        bar = call.progress(total, "score")

    async def prepare(pair: Any) -> Job[list[Score]]:
        if not _is_pair(pair):
            message = "questions must be pairs of a context and its choices"
            raise InvalidRequestError(message, "questions")
        context = as_prompt("context", pair[0], given)
        plan = await scorer.plan(context, as_list("continuations", pair[1]))

        async def run() -> list[Score]:
            results = await scorer.score(plan, bar.advance if bar else None)
            return [score_of(result, plan.start_id, service.tokenizer) for result in results]

        return Job(run, plan.weight, plan.warnings)

    return call.results(questions, prepare, "score", bar)


def score_by_word(
    call: LibraryCall,
    service: Service,
    texts: Inputs,
    rules: ScoringRules,
    given: Mapping[str, Any],
    *,
    context: Any,
    spans: Any,
    correct_spaces: bool,
) -> Any:
    """The words of each text. `context` and `spans` may have an item for each text."""
    with call.terms():
        scorer = Scorer(service, rules)
        words = WordScorer(scorer, correct_spaces)
    is_shared = context is None or (
        not isinstance(context, Iterator) and read_sources("context", context).is_single
    )
    texts = with_own(texts, "context", context, is_shared)
    texts = with_own(texts, "spans", spans, is_shared=spans is None)

    async def prepare(item: Any) -> Job[WordScores]:
        (text, context), spans = item
        source = as_prompt("context", "" if context is None else context, given)
        own = [as_text("text", text)]
        ranges = await words.read_spans(own, [spans if spans is None else as_list("spans", spans)])
        with field_names(_AS_TEXT):
            plan = await scorer.plan(source, own)
        [planned], [layout] = plan.texts, await words.layouts(plan.texts, ranges)

        async def run() -> WordScores:
            [result] = await scorer.score(plan)
            logprobs = word_logprobs(layout, result, await words.shifts(planned))
            score = score_of(result, plan.start_id, service.tokenizer)
            return word_scores_of(score, layout.words, logprobs)

        return Job(run, plan.weight + words.extra_weight, plan.warnings + layout.warnings)

    return call.results(texts, prepare, "text")


def score_each_masked(
    call: LibraryCall, service: Service, texts: Inputs, rules: ScoringRules
) -> Any:
    """The pseudo-log-likelihood of each text."""
    with call.terms():
        require_masked(service)
        scorer = Scorer(service, rules)

    async def prepare(text: object) -> Job[Score]:
        with field_names({"continuations": "texts"}):
            plan = await scorer.plan("", [as_text("texts", text)])

        async def run() -> Score:
            return score_of((await scorer.score(plan))[0], None, service.tokenizer)

        return Job(run, plan.weight, plan.warnings)

    return call.results(texts, prepare, "text")


def fill_masks(
    call: LibraryCall,
    service: Service,
    texts: Inputs,
    top_k: int | None,
    candidates: Iterable[str] | None,
) -> Any:
    """For each text, a list of tokens for each of its masks."""
    require_masked(service)
    words, call_id = (
        None if candidates is None else as_list("candidates", candidates),
        new_call_id(),
    )

    async def prepare(text: object) -> Job[list[list[Token]]]:
        job = await fill_mask_job(service, as_text("text", text), top_k, words, call_id)

        async def run() -> list[list[Token]]:
            return [[alternative_of(x, service.tokenizer) for x in row] for row in await job.run()]

        return Job(run, job.weight)

    return call.results(texts, prepare, "text")


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2
