"""Checks the task that a checkpoint was trained for, so that it is never served for another."""

import logging
import re
from collections.abc import Collection

from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.layouts import GENERATOR_CLASS
from truetoken.errors import LoadError
from truetoken.models.families import FAMILIES, encoder_family

logger = logging.getLogger(__name__)

# By the end of transformers' name for the class.
_OTHER_JOBS = {
    "SequenceClassification": "scores or classifies whole texts",
    "TokenClassification": "labels each token",
    "QuestionAnswering": "finds answers in a text",
    "MultipleChoice": "chooses among answers",
    "NextSentencePrediction": "says whether one text follows another",
    "RewardModel": "gives rewards",
    "ForRanking": "reranks",
    "ColBERT": "gives a vector for each token",
}
_ENCODER_CLASS = re.compile("ForMaskedLM|EncoderModel")
_ENCODER_TYPE = re.compile(r".*bert.*|electra|new|gte|longformer|funnel|(xlm-)?roformer|xmod")
_HEAD = re.compile(r"(score|classifier|classification_head|qa_outputs|v_head|linear)\.")
IN_TOWER = re.compile(r"vis(ion|ual)|multi_?modal|(^|\.)connector\.")
NOT_TEXT = re.compile(rf"{IN_TOWER.pattern}|audio|(^|\.)mtp\.")  # towers and draft heads
# NOT_TEXT, computed buffers, quantised tensors' parts, tied tables and the next-sentence head.
_NEVER_NEEDED = re.compile(
    rf"{NOT_TEXT.pattern}|(^|\.)pooler\.|inv_freq|position_ids|_scales?(_inv)?$"
    r"|_blocks$|\.(masked_)?bias$|embed_tokens|lm_head\.weight|relative_attention_bias"
    r"|cls\.seq_relationship\."
)


def check_job(checkpoint: Checkpoint) -> None:
    """Refuses a checkpoint whose job no backend does. It needs no weights."""
    name, pipeline = _class_name(checkpoint), checkpoint.pipeline
    kinds = [pipeline.first, *(module.kind for module in pipeline.modules)]
    maker = pipeline.settings.get("model_type")
    pools = kinds[:2] == ["Transformer", "Pooling"] and maker in (None, "SentenceTransformer")
    if pools or (kinds == ["Transformer", "LogitScore"] and maker in (None, "CrossEncoder")):
        return
    if kinds != ["Transformer"] or maker not in (None, "SentenceTransformer", "CrossEncoder"):
        reranks = maker == "CrossEncoder" or "LogitScore" in kinds
        raise LoadError(
            f"{checkpoint.name} is {'a reranker' if reranks else 'an embedding model'} of a kind "
            f"that truetoken does not run: its modules.json lists {', '.join(kinds):.200}, and "
            "truetoken runs Transformer and LogitScore, or Transformer, Pooling, then any Dense "
            "modules, then Normalize"
        )
    for ending, job in _OTHER_JOBS.items():
        if name.endswith(ending):
            head = "does not run that head"
            if ending == "SequenceClassification":
                model_type = str(checkpoint.config.get("model_type"))
                if _is_native_encoder(checkpoint) or model_type in FAMILIES.keys() - {"t5"}:
                    return
                head = f"does not run that head on model_type {model_type!r:.80}"
            raise LoadError(f"{checkpoint.name} is a {name:.80}, which {job}; truetoken {head}")


def native_only_job(checkpoint: Checkpoint) -> str | None:
    """What the model is, such as "an encoder", if the torch backend cannot do its job."""
    config, name = checkpoint.config, _class_name(checkpoint)
    is_decoder = config.get("is_decoder") or config.get("is_encoder_decoder")
    has_type = _ENCODER_TYPE.fullmatch(str(config.get("model_type"))) and not is_decoder
    if (
        _is_native_encoder(checkpoint)
        or _ENCODER_CLASS.search(name)
        or (has_type and not GENERATOR_CLASS.search(name))
    ):
        return "an encoder"
    if modules := checkpoint.pipeline.modules:
        return "a reranker" if modules[0].kind == "LogitScore" else "an embedding model"
    return "a classifier" if name.endswith("SequenceClassification") else None


def is_bare(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is of a bare class such as MistralModel, with no output layer."""
    name = _class_name(checkpoint)
    return name.endswith("Model") and "Head" not in name


def check_unused(checkpoint: Checkpoint, unused: Collection[str]) -> None:
    """Names the tensors that were not read, and refuses a head that may be the model's job."""
    names = sorted(name for name in unused if not _NEVER_NEEDED.search(name))
    is_job_stated = checkpoint.pipeline.modules or GENERATOR_CLASS.search(_class_name(checkpoint))
    if not is_job_stated and (head := next(filter(_HEAD.match, names), None)):
        raise LoadError(
            f"{checkpoint.name} has a head, {head:.80}, and its config.json names no class that "
            "truetoken runs with it; without it the model would do another job"
        )
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        message = "Weights of %s that the model does not use: %.80s%s"
        logger.warning(message, checkpoint.name, names[0], more)


def _is_native_encoder(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return encoder_family(config) is not None and not config.get("is_decoder")


def _class_name(checkpoint: Checkpoint) -> str:
    names = checkpoint.config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""
