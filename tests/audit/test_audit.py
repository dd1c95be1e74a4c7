import functools
import json
import subprocess
import threading
from contextlib import closing

import pytest
from support.faulty_proxy import Proxy, choices, edit_text, noise, requests, values, without
from support.guides import blocks
from support.serving import COMMAND, MODEL

from truetoken.audit import client as client_module
from truetoken.audit.client import AuditClient, AuditError
from truetoken.audit.reference import Reference
from truetoken.audit.run import run_audit
from truetoken.config import EngineConfig, ServiceConfig

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def proxy(server):
    with Proxy(server) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(scope="module")
def run(proxy):
    with closing(Reference(EngineConfig(model=MODEL, threads=1), ServiceConfig())) as reference:
        scores = functools.cache(reference.scores)
        reference.scores = lambda context, ids: scores(tuple(context), tuple(ids))

        def findings(fault, requests_per_s=1e9):
            proxy.inject(fault)
            with closing(
                AuditClient(proxy.url, api_key=None, requests_per_s=requests_per_s)
            ) as client:
                return {(f.route, f.check): f for f in run_audit(client, reference, MODEL, 0.15)}

        yield findings


def having(findings, status):
    return {key for key, finding in findings.items() if finding.status == status}


def test_our_server_passes_every_check(run):
    findings = run(None)
    assert len(having(findings, "pass")) == len(findings) == 21
    assert "mean error 0, largest 0" in findings["chat", "logprobs"].summary


@pytest.mark.parametrize("change", [lambda x: round(x, 2), noise(0.03)])
def test_rounding_is_no_fault(run, change):
    findings = run(values(change))
    assert not having(findings, "fault") | having(findings, "untested")
    assert "but for rounding" in findings["completions", "logprobs"].summary


def streamed(proxy, body):
    return body.get("stream")


def under_load(proxy, body):
    """Only the third sending of a probe waits for the others, which must thus come at once."""
    is_burst = proxy.times_seen(body) == 3 and "logprobs" in body
    return is_burst and proxy.together.wait(60) >= 0


def shift(choice, body):
    logprobs = choice["logprobs"] or {}
    if items := logprobs.get("content"):
        for item, value in zip(items[1:], [item["logprob"] for item in items], strict=False):
            item.update(logprob=value, top_logprobs=[])
    if row := logprobs.get("token_logprobs"):
        logprobs.update(token_logprobs=row[:1] + row[:-1], top_logprobs=None)


def drop_first_entry(choice, body):
    for name, column in (choice["logprobs"] or {}).items():
        choice["logprobs"][name] = column and column[1:]


def vocabulary_pieces(choice, body):
    logprobs = choice["logprobs"] or {}
    for item in logprobs.get("content", ()):
        item.update(token=item["token"].replace(" ", "Ġ"), bytes=None)
    logprobs["tokens"] = [token.replace(" ", "Ġ") for token in logprobs.get("tokens", ())]


def late_offsets(choice, body):
    if offsets := (choice["logprobs"] or {}).get("text_offset"):
        offsets[:] = [offset + 1 for offset in offsets]


def rename(old, new):
    return choices(lambda c, _: c["finish_reason"] == old and c.update(finish_reason=new))


def unclosed(proxy, body, send):
    proxy.closes_streams = False
    return send(body)


def other_seed(proxy, body, send):
    return send(
        body | {"seed": body["seed"] + proxy.times_seen(body) - 1} if "seed" in body else body
    )


def in_messages(change):
    return requests(lambda b: b | {"messages": change(b["messages"])} if "top_logprobs" in b else b)


def shouted(messages):
    """As many tokens as before, so that only the numbers tell."""
    return [m | {"content": m["content"].replace(".", "!").replace("?", "!")} for m in messages]


BOTH, TEXT, CHAT = ("completions", "chat"), ("completions",), ("chat",)
FAULTS = {
    "another model": (values(noise(1.5)), BOTH, "logprobs", "another model"),
    "coarse weights": (values(noise(0.5)), BOTH, "logprobs", "more than rounding"),
    "scaled": (values(lambda x: x * 1.02), BOTH, "logprobs", "too low"),
    "offset": (values(lambda x: x - 0.01), BOTH, "logprobs", "too low"),
    "all zero": (values(lambda x: 0.0), BOTH, "logprobs", "too high"),
    "prompt alone": (
        values(noise(1.5), lambda _, b: "echo" in b),
        TEXT,
        "prompt_logprobs",
        "model",
    ),
    "shifted": (choices(shift), BOTH, "alignment", "previous token's"),
    "shifted prompt": (choices(shift), TEXT, "prompt_logprobs", "previous token's"),
    "entry lost": (choices(drop_first_entry), BOTH, "alignment", "19 entries for 20"),
    "pieces": (choices(vocabulary_pieces), BOTH, "alignment", "the tokens spell"),
    "offsets": (choices(late_offsets), TEXT, "alignment", "text_offset"),
    "not greedy": (
        requests(lambda b: b | {"seed": 1, "temperature": 1} if "logprobs" in b else b),
        BOTH,
        "greedy",
        "only",
    ),
    "cache": (values(noise(0.02), lambda p, b: p.times_seen(b) > 1), BOTH, "repeats", "moved"),
    "load": (values(noise(0.02), under_load), BOTH, "load", "moved"),
    "seed ignored": (other_seed, BOTH, "seeds", "with one seed"),
    "seed fixed": (
        requests(lambda b: b | {"seed": 7} if "seed" in b else b),
        BOTH,
        "seeds",
        "same",
    ),
    "spaces lost": (
        choices(lambda c, _: edit_text(c, str.strip), streamed),
        BOTH,
        "streams",
        "text",
    ),
    "no logprobs": (choices(lambda c, _: c.update(logprobs=None), streamed), BOTH, "streams", "0"),
    "no [DONE]": (unclosed, BOTH, "streams", "[DONE]"),
    "stop ignored": (requests(lambda b: without(b, "stop")), BOTH, "stops", "should end"),
    "stop leaks": (
        requests(lambda b: b | {"include_stop_str_in_output": True} if "stream" in b else b),
        *(BOTH, "stops", "should end"),
    ),
    "always stop": (rename("length", "stop"), BOTH, "finish_reasons", "max_tokens gives"),
    "always length": (rename("stop", "length"), BOTH, "finish_reasons", "end with the reason"),
    "one too many": (
        requests(lambda b: b | {"max_tokens": 4} if b["max_tokens"] == 3 else b),
        *(BOTH, "finish_reasons", "pass max_tokens"),
    ),
    "hidden system": (
        in_messages(lambda messages: [{"role": "system", "content": "Hi"}, *messages]),
        *(CHAT, "template", "and should have"),
    ),
    "same length": (in_messages(shouted), CHAT, "template", "another prompt"),
    "crash": (lambda p, b, send: 500 if "stop" in b else send(b), BOTH, "stops", "HTTP 500"),
    "nonsense": (lambda p, b, send: [{"choices": [3]}], BOTH, "route", "cannot be read"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_found_with_a_request_that_was_sent(run, proxy, name):
    fault, routes, check, words = FAULTS[name]
    findings = run(fault)
    for finding in (findings[route, check] for route in routes):
        assert finding.status == "fault" and words in finding.summary, finding
        assert finding.requests and all(proxy.times_seen(r.body) for r in finding.requests)
        assert finding.summary.isprintable()
    if check in ("repeats", "load", "seeds", "stops"):
        assert having(findings, "fault") == {(route, check) for route in routes}


def test_what_is_not_offered_is_untested(run):
    def plain(proxy, body, send):
        return 404 if "prompt" in body else 400 if "logprobs" in body else send(body)

    findings = run(plain)
    assert not having(findings, "fault")
    untested = {("completions", "route"), ("chat", "logprobs"), ("chat", "alignment")}
    assert having(findings, "untested") == untested


def test_the_rate_is_bounded(run, proxy, monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(client_module, "time", clock := Clock())
    run(None, requests_per_s=0.5)
    assert proxy.seen.total() < 50 and clock.now == 2 * (proxy.seen.total() - 1)
    with pytest.raises(AuditError, match="stays busy"):
        run(lambda *_: 429)
    assert proxy.seen.total() == 3


def test_the_guides_command_reports_a_fault_that_its_request_shows(server, proxy, tmp_path):
    proxy.inject(FAULTS["stop ignored"][0])
    _, text = blocks("docs/guides/compare-and-audit.md", server, "console")[0]
    arguments = text.replace(server.url, proxy.url).split()[1:]
    more = ["--threads", "1", "--rate", "1000", "--api-key", "secret"]
    done = subprocess.run(
        [*COMMAND, *arguments, *more], capture_output=True, text=True, cwd=tmp_path
    )
    written = (tmp_path / "audit.json").read_text()
    assert done.returncode == 1, done.stderr
    assert proxy.keys == {"Bearer secret"} and "secret" not in done.stdout + written
    report = json.loads(written)
    assert (report["version"], report["passed"], report["faults"]) == (1, 19, 2)
    (request,) = next(f for f in report["findings"] if f["status"] == "fault")["requests"]
    assert request["curl"] in done.stdout
    reply = json.loads(subprocess.check_output(f"no_proxy=127.0.0.1 {request['curl']}", shell=True))
    assert request["body"]["stop"][0] in reply["choices"][0]["text"]


def test_a_server_that_cannot_be_audited_is_not_a_faulty_one(run):
    with pytest.raises(AuditError, match="--api-key"):
        run(lambda *_: 401)
    done = subprocess.run([*COMMAND, "audit", "nowhere", "--reference", MODEL], capture_output=True)
    assert done.returncode == 2 and b"must start with http" in done.stderr
