"""Metrics, request ids and the log."""

import re
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.serving import CHAT, COMPLETIONS, wait_until

# Dashboards rely on these, so none may go.
PINNED = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info",
    "counter": """prompt_tokens generation_tokens prefix_cache_queries prefix_cache_hits
        request_success num_preemptions spec_decode_num_draft_tokens
        spec_decode_num_accepted_tokens""",
    "histogram": """time_to_first_token_seconds inter_token_latency_seconds
        request_time_per_output_token_seconds request_decode_time_seconds
        e2e_request_latency_seconds request_queue_time_seconds request_prefill_time_seconds
        request_inference_time_seconds request_prompt_tokens request_generation_tokens
        request_params_max_tokens request_params_n iteration_tokens_total
        request_max_num_generation_tokens""",
}


def quiet_metrics(server):
    def read():
        metrics = server.metrics()
        is_busy = metrics["vllm:num_requests_running"] or metrics["vllm:num_requests_waiting"]
        return None if is_busy else metrics

    return wait_until(read)


def test_the_metrics_keep_their_names_and_kinds(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    ours = {f.name: f.type for f in families if not f.name.startswith("process_")}
    pinned = {f"vllm:{name}": kind for kind, names in PINNED.items() for name in names.split()}
    on_disk = (f"truetoken:disk_cache_{name}" for name in ("hits", "read_bytes", "written_bytes"))
    assert ours == pinned | dict.fromkeys(("http_requests", *on_disk), "counter")


def test_metrics_agree_with_usage(server):
    body = {"prompt": "Count on the metrics. " * 8, "max_tokens": 3, "ignore_eos": True}
    before = quiet_metrics(server)
    usages = [server.reply(COMPLETIONS, **body)["usage"] for _ in range(2)]
    after = quiet_metrics(server)
    prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    cached_tokens = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached_tokens > 0
    expected = {
        "prompt_tokens_total": prompt_tokens,
        "prefix_cache_queries_total": prompt_tokens,
        "prefix_cache_hits_total": cached_tokens,
        "generation_tokens_total": 6,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 4,
        "e2e_request_latency_seconds_count": 2,
        "request_prompt_tokens_sum": prompt_tokens,
        "request_generation_tokens_sum": 6,
        "request_params_max_tokens_sum": 6,
        "request_params_n_sum": 2,
        "request_max_num_generation_tokens_sum": 6,
        "kv_cache_usage_perc": 0,
    }
    assert {name: after[f"vllm:{name}"] - before[f"vllm:{name}"] for name in expected} == expected
    for phase in ("queue", "prefill", "inference"):
        name = f"vllm:request_{phase}_time_seconds"
        assert after[f"{name}_count"] - before[f"{name}_count"] == 2
        assert after[f"{name}_bucket"] > after[f"{name}_count"]  # it has several
    text, labels = server.http.get("/metrics").text, f'model_name="{server.model}"'
    assert f'vllm:request_success_total{{engine="0",finished_reason="length",{labels}}}' in text
    assert f'http_requests_total{{handler="{COMPLETIONS}",method="POST",status="2xx"}}' in text


def test_gauges_follow_a_stream_whose_client_leaves(server):
    before = quiet_metrics(server)
    body = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True, "n": 2}
    with server.http.stream("POST", COMPLETIONS, json=body) as response:
        wait_until(lambda: server.metrics()["vllm:num_requests_running"] == 2)
        assert server.metrics()["vllm:kv_cache_usage_perc"] > 0
    server.wait_for_log(f"id={response.headers['x-request-id']} .* finish=abort")
    after = quiet_metrics(server)
    assert after["vllm:request_success_total"] - before["vllm:request_success_total"] == 2
    assert after["vllm:kv_cache_usage_perc"] == 0


def test_a_request_has_one_line_with_its_callers_id(server):
    body = {"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True, "n": 2}
    response = server.http.post(COMPLETIONS, json=body, headers={"X-Request-Id": "trace-41"})
    assert response.headers["x-request-id"] == "trace-41"
    server.wait_for_log(
        rf"POST {COMPLETIONS} 200 id=trace-41 client=127.0.0.1 ms=\d+ "
        r"prompt_tokens=3 cached_tokens=\d generated_tokens=4 first_token_ms=\d+ "
        r"(tokens_per_s=[\d.]+ )?finish=length call=\w+ "
        rf"model={server.model}\n"
    )
    assert server.log().count("trace-41") == 1


@pytest.mark.parametrize("offered", [b"two words", b"a" * 129, b"\xe9", b""])
def test_an_odd_id_is_replaced(server, offered):
    response = server.http.get("/nowhere", headers={"X-Request-Id": offered})
    assert re.fullmatch("[0-9a-f]{32}", response.headers["x-request-id"])


def test_nothing_that_a_client_wrote_reaches_the_log_or_the_labels(server):
    secret = "a classified matter"
    server.post(COMPLETIONS, prompt=secret, max_tokens=1, **{secret: 1})
    server.post(COMPLETIONS, prompt=secret, max_tokens=secret)
    server.post(CHAT, messages=[{"role": secret, "content": secret}], max_tokens=1)
    server.http.post(COMPLETIONS, content=secret, params={"prompt": secret})
    server.http.get("/made-up%0AINFO%20forged")
    server.wait_for_log("GET /made-up%0AINFO%20forged 404")
    assert "classified" not in server.log()
    assert "made-up" not in server.http.get("/metrics").text


@pytest.mark.slow
def test_start_up_does_not_import_what_only_some_servers_need():
    code = "import sys, truetoken.cli.serve, truetoken.server.lifecycle; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"grpc", "ray", "torch"}.intersection(modules)
