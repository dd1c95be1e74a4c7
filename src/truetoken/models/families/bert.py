"""BERT and its kin, which differ in their names and their positions."""

from dataclasses import replace

from truetoken.errors import LoadError
from truetoken.models.classifier import ClassifierHead, HeadTransform
from truetoken.models.encoder import Encoder, MaskedHead
from truetoken.models.families.common import classifies
from truetoken.models.families.t5 import relative_buckets
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.mlp import Mlp
from truetoken.models.post_norm import PostNormLayout, PostNormStack
from truetoken.models.settings import MAX_HEAD_SIZE, MAX_LAYERS, Settings

_NUM_BUCKETS, _MAX_DISTANCE = 32, 128  # MPNet's, whatever its config.json says
BERT_CLASSIFIER = ClassifierHead("cls", HeadTransform("pooler.dense", "Tanh"), "classifier")
_ROBERTA_CLASSIFIER = ClassifierHead(
    "cls", HeadTransform("classifier.dense", "Tanh"), "classifier.out_proj"
)
_DISTILBERT_CLASSIFIER = ClassifierHead(
    "cls", HeadTransform("pre_classifier", "ReLU"), "classifier"
)
_ROBERTA_MASKED_HEAD = MaskedHead(
    activation="gelu",
    dense="lm_head.dense",
    norm="lm_head.layer_norm",
    decoder="lm_head.decoder",
    biases=("lm_head.decoder.bias", "lm_head.bias"),
)
_MPNET = PostNormLayout(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT = PostNormLayout(
    layers="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up=("ffn.lin1",),
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)


def bert(config: Settings) -> Encoder:
    stack = read_post_norm_stack(config)
    return with_heads(stack, BERT_CLASSIFIER, MaskedHead(activation=stack.mlp.activation))


def roberta(config: Settings) -> Encoder:
    stack = read_post_norm_stack(config.with_defaults(vocab_size=50265))
    padding = config.count("pad_token_id", 1, least=0, most=stack.num_positions - 2)
    stack = replace(stack, first_position=padding + 1)
    return with_heads(stack, _ROBERTA_CLASSIFIER, _ROBERTA_MASKED_HEAD)


def mpnet(config: Settings) -> Encoder:
    stack = replace(
        read_post_norm_stack(config.with_defaults(vocab_size=30527)),
        layout=_MPNET,
        first_position=2,
        num_token_types=0,
        relative_buckets=tuple(relative_buckets(_NUM_BUCKETS, _MAX_DISTANCE, bidirectional=True)),
        num_buckets=_NUM_BUCKETS,
    )
    return with_heads(stack, _ROBERTA_CLASSIFIER, _ROBERTA_MASKED_HEAD)


def distilbert(config: Settings) -> Encoder:
    config.activation("activation", "gelu")  # so that a refusal names DistilBERT's own key
    as_bert = config.with_values(
        hidden_size=config.count("dim", 768),
        num_hidden_layers=config.count("n_layers", 6, most=MAX_LAYERS),
        num_attention_heads=config.count("n_heads", 12),
        intermediate_size=config.count("hidden_dim", 3072),
        hidden_act=config.text("activation", "gelu"),
        layer_norm_eps=1e-12,
    )
    stack = replace(read_post_norm_stack(as_bert), layout=_DISTILBERT, num_token_types=0)
    masked_head = MaskedHead(
        activation=stack.mlp.activation,
        dense="vocab_transform",
        norm="vocab_layer_norm",
        decoder="vocab_projector",
        biases=("vocab_projector.bias",),
    )
    return with_heads(stack, _DISTILBERT_CLASSIFIER, masked_head)


def read_post_norm_stack(config: Settings) -> PostNormStack:
    config.unsupported_if_set("is_decoder", "add_cross_attention")
    if config.text("position_embedding_type", "absolute") != "absolute":
        config.unsupported("position_embedding_type")
    size, num_heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
    if size % num_heads or (head_size := size // num_heads) > MAX_HEAD_SIZE:
        raise LoadError(f"{config.source}: {num_heads} heads cannot share a width of {size}")
    return PostNormStack(
        layout=PostNormLayout(),
        vocab_size=config.count("vocab_size", 30522, most=2**30),
        hidden_size=size,
        num_layers=config.count("num_hidden_layers", 12, most=MAX_LAYERS),
        attention=Attention(
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_size=head_size,
            scale=head_size**-0.5,
            bidirectional=True,
            qkv_bias=True,
            out_bias=True,
        ),
        mlp=Mlp(
            size=config.count("intermediate_size", 3072),
            activation=config.activation("hidden_act", "gelu"),
            gated=False,
            bias=True,
        ),
        norm_eps=config.number("layer_norm_eps", 1e-12, zero=True),
        tied=config.flag("tie_word_embeddings", True),
        num_positions=config.count("max_position_embeddings", 512, least=3),
        num_token_types=config.count("type_vocab_size", 2),
        reads_pairs=classifies(config),
    )


def with_heads(
    stack: PostNormStack, classifier: ClassifierHead, masked_head: MaskedHead
) -> Encoder:
    """The encoder, with the head that its class may have."""
    if stack.reads_pairs:
        return Encoder(stack=stack, classifier=classifier)
    return Encoder(stack=stack, masked_head=masked_head)
