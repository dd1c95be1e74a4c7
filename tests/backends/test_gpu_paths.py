"""What only a GPU would run, run on the CPU."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from truetoken.backends.torch import devices, sampling
from truetoken.batch import LogitsQuery, SampleSpec
from truetoken.kernels.logits import read_logits
from truetoken.kernels.selection import open_kernels
from truetoken.types import Sampling

pytestmark = pytest.mark.slow

VOCAB_SIZE = 5003


@pytest.mark.parametrize(
    ("options", "is_copied"),
    [
        ({"temperature": 0}, False),
        ({}, False),
        ({"temperature": 1.7}, False),
        ({"top_k": 40, "top_p": 0.9}, False),
        ({"temperature": 0.7, "top_p": 0.9, "typical_p": 0.8}, False),
        ({"min_p": 0.05}, False),
        ({"temperature": 5.0, "top_p": 0.9}, True),
        ({"top_k": 2000}, True),
        ({"logit_bias": ((4, 30.0),)}, True),
    ],
)
def test_short_rows_lead_to_the_tokens_of_whole_ones(monkeypatch, options, is_copied):
    logits = torch.randn(40, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * 3
    kernels, widths = open_kernels(1), []
    queries = [LogitsQuery(0, SampleSpec(Sampling(**options), seed, 0, 0)) for seed in range(40)]

    def to_host(tensor):
        widths.append(tensor.shape[-1])
        return tensor.contiguous().numpy()

    monkeypatch.setattr(sampling, "_to_host", to_host)
    results = sampling.read_on_device(kernels, logits, queries)
    assert results == read_logits(kernels, logits.numpy(), queries)
    assert (VOCAB_SIZE in widths) == is_copied


def test_a_filter_that_short_rows_do_not_know_gets_the_whole_row(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class WithNewFilter(Sampling):
        top_n_sigma: float = 0.0

    widths, to_host = [], sampling._to_host
    monkeypatch.setattr(sampling, "_to_host", lambda t: widths.append(t.shape[-1]) or to_host(t))
    logits = torch.randn(1, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    for value in (0.0, 1.0):
        spec = SampleSpec(WithNewFilter(top_n_sigma=value), 0, 0, 0)
        sampling.read_on_device(open_kernels(1), logits, [LogitsQuery(0, spec)])
        assert (VOCAB_SIZE in widths) == bool(value)


def test_scores_and_faults_survive_among_short_rows():
    logits = torch.randn(5, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    logits[3:, 4000] = torch.nan
    greedy, plain = (SampleSpec(Sampling(temperature=t), 1, 0, 0) for t in (0, 1))
    tokens = [(plain, None), (plain, 2), (7, 0), (greedy, None), (plain, None)]
    kernels, queries = open_kernels(1), [LogitsQuery(0, *token) for token in tokens]
    results = sampling.read_on_device(kernels, logits, queries)
    assert results == read_logits(kernels, logits.numpy(), queries)
    assert [bool(result.fault) for result in results] == [False, False, False, True, True]


def test_cuda_runs_without_cudnn_attention(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    torch.backends.cuda.enable_cudnn_sdp(True)
    devices.open_device("cuda")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_gpu_check_passes_on_the_cpu(capsys):
    tool = runpy.run_path(
        str(Path(__file__).parents[2] / "tools" / "gpu_check" / "torch_backend.py")
    )
    assert tool["main"](["cpu", "--small"]) == 0, capsys.readouterr().out
    report = capsys.readouterr().out
    assert "out of memory: served, served, served, served" in report
    assert report.count("tokens a second") == 6
