"""Every front end's routes. Each entry takes the served models and the body reader."""

from truetoken.api import fill_mask, loglikelihood, mlc, playground, systemone
from truetoken.api.anthropic import routes as anthropic
from truetoken.api.caikit import http as caikit
from truetoken.api.megatron import routes as megatron
from truetoken.api.ollama import routes as ollama
from truetoken.api.openai import decisions, embeddings, models
from truetoken.api.openai import routes as openai
from truetoken.api.openai.responses import routes as responses
from truetoken.api.vllm import classify, health, lora, rerank, tokens

ROUTERS = (
    openai.router,
    responses.router,
    anthropic.router,
    loglikelihood.router,
    fill_mask.router,
    embeddings.router,
    classify.router,
    rerank.router,
    decisions.router,
    systemone.router,
    models.router,
    lora.router,
    tokens.router,
    health.router,
    caikit.router,
    megatron.router,
    mlc.router,
    ollama.router,
    playground.router,
)
