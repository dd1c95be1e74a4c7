"""The masked-LM heads of random encoders, at the engine, against transformers."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.driving import INSTRUCTION_SETS, open_engine, request, run
from support.tiny_encoders import (
    FAMILIES,
    PIECES,
    tiny_encoder,
    transformers_encoder,
    write_json,
    write_modules,
)

from truetoken.types import Logprobs, Pooled, Stopping

pytestmark = pytest.mark.slow

MASK_ID = PIECES.index("[UNK]")
IDS = (0, 9, MASK_ID, *range(10, 40), MASK_ID, 2)
PAIRS = ((33, 12), (2, 7), (2, 50), (0, 0), (34, 2))  # out of order, repeated and at both ends
NO_TOKENS = Stopping(max_tokens=0)


def masked_model(folder, family="bert", **settings):
    """Saves a random model, and returns transformers' logits for IDS."""
    import torch

    model, _ = transformers_encoder(folder, family, "AutoModelForMaskedLM", **settings)
    write_json(folder / "tokenizer_config.json", {"mask_token": "[UNK]"})
    return model(torch.tensor([IDS])).logits[0]


def masking(ids=IDS, pairs=PAIRS, **logprobs):
    wanted = Logprobs(prompt=3, **logprobs)
    return request(ids, masked=pairs, stopping=NO_TOKENS, logprobs=wanted)


def answers(folder, *requests, **config):
    with open_engine(folder, **{"threads": 1, **config}) as engine:
        return run(engine, requests)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_pair_is_scored_at_its_own_position(tmp_path, caplog, family, tied):
    # RoBERTa's and MPNet's heads use GELU whatever the layers do.
    activation = {"activation" if family == "distilbert" else "hidden_act": "relu"}
    logits = masked_model(tmp_path, family, tie_word_embeddings=tied, **activation)
    with open_engine(tmp_path, threads=1) as engine:
        assert (engine.card.mask_id, engine.card.generates) == (MASK_ID, False)
        (reply,) = run(engine, [masking(token_ids=(8, 5), entropy=True, temperature=0.7)])
    assert "does not use" not in caplog.text
    for (position, token_id), score in zip(PAIRS, reply.prompt_scores, strict=True):
        row = (logits[position] / 0.7).log_softmax(0).numpy()
        order = np.argsort(-row).tolist()
        assert score.rank == 1 + order.index(token_id)
        assert [other.id for other in score.top + score.listed] == [*order[:3], 8, 5]
        ours = [score.logprob, *(other.logprob for other in score.top + score.listed)]
        assert ours == pytest.approx(row[[token_id, *order[:3], 8, 5]], abs=1e-4)
        assert score.entropy == pytest.approx(-(np.exp(row) * row).sum(), abs=1e-4)


def test_scores_have_the_same_bits_alone_and_in_any_batch(tmp_path):
    masked_model(tmp_path)
    (alone,) = answers(tmp_path, masking())
    others = [masking(IDS[:length], [(1, 5)] * length) for length in range(2, 30)]
    others.append(request(IDS, stopping=NO_TOKENS, pooled=Pooled()))
    for isa in INSTRUCTION_SETS:
        config = {"isa": isa, "threads": 3, "max_num_batched_tokens": 64}
        *_, among, _ = answers(tmp_path, *others, masking(), others[0], **config)
        assert among.prompt_scores == alone.prompt_scores


def test_tensorflows_names_and_a_next_sentence_head_change_nothing(tmp_path, caplog):
    masked_model(tmp_path)
    (before,) = answers(tmp_path, masking())
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in load_file(tmp_path / "model.safetensors").items()
    }
    tensors["cls.seq_relationship.weight"] = np.ones((2, 36), np.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    assert answers(tmp_path, masking())[0].prompt_scores == before.prompt_scores
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_the_head_changes_no_embedding_and_shares_the_word_table(tmp_path, dtype):
    def embed():
        with open_engine(tmp_path, threads=1, dtype=dtype) as engine:
            (reply,) = run(engine, [request(IDS, stopping=NO_TOKENS, pooled=Pooled())])
            return engine.card.mask_id, reply.pooled.tobytes(), engine.backend.weight_bytes

    masked_model(tmp_path, vocab_size=5000)
    _, vector, num_bytes = embed()
    write_modules(tmp_path, ("Pooling", {}))
    mask_id, pipelines_vector, pipelines_bytes = embed()
    assert (mask_id, pipelines_vector) == (None, vector)
    assert 0 < num_bytes - pipelines_bytes < 5000 * 36


def test_a_mask_token_needs_a_head_and_a_head_needs_a_mask_token(tmp_path):
    def mask_id():
        with open_engine(tmp_path, threads=1) as engine:
            return engine.card.mask_id

    masked_model(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {})
    assert mask_id() is None
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("[PAD]", "[MASK]"))
    assert mask_id() == PIECES.index("[PAD]")
    for kind in ("AutoModel", "AutoModelForSequenceClassification"):
        transformers_encoder(tmp_path, "bert", kind)
        write_json(tmp_path / "tokenizer_config.json", {"mask_token": "[UNK]"})
        assert mask_id() is None


def test_a_bad_request_is_refused_before_it_joins_a_batch(tmp_path):
    masked_model(tmp_path)
    with open_engine(tmp_path, threads=1) as engine:
        for bad, reason in (
            (masking(pairs=[(len(IDS), 5)]), "outside the prompt"),
            (masking(pairs=[(-1, 5)]), "outside the prompt"),
            (masking(pairs=[(1, len(PIECES))]), "outside the vocabulary"),
            (masking(distributions_from=0), "no tokens or distributions"),
            (request(IDS, masked=PAIRS, logprobs=Logprobs(prompt=0)), "no tokens"),
            (masking(pairs=()), "no logits"),
        ):
            with pytest.raises(ValueError, match=reason):
                engine.add(bad)
    with pytest.raises(ValueError, match="no masked-LM head"):
        answers(tiny_encoder(), masking())
