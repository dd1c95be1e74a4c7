"""Every front end's routes. Each entry takes the served models and the body reader."""

from truetoken.api import health, loglikelihood, lora, mlc, playground, tokens
from truetoken.api.anthropic import routes as anthropic
from truetoken.api.caikit import http as caikit
from truetoken.api.decisions import openai as decisions
from truetoken.api.decisions import systemone
from truetoken.api.megatron import routes as megatron
from truetoken.api.openai import models
from truetoken.api.openai import routes as openai
from truetoken.api.pooling import routes as pooling
from truetoken.api.responses import routes as responses

ROUTERS = (
    openai.router,
    responses.router,
    anthropic.router,
    loglikelihood.router,
    pooling.router,
    decisions.router,
    systemone.router,
    models.router,
    lora.router,
    tokens.router,
    health.router,
    caikit.router,
    megatron.router,
    mlc.router,
    playground.router,
)
