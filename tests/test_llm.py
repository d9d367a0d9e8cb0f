"""The prompt, and the proposer against a scripted HTTP server on localhost. Tests marked `llm` use a real endpoint."""

import copy
import json
import logging
import os
import pickle
import runpy
import threading
import traceback
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import conceptscale as cs
from conceptscale.concepts.recorded import (
    BEIJING_COLUMN_DESCRIPTIONS,
    BEIJING_DOMAIN,
    beijing_concepts,
    load_smollm2_concepts,
    load_smollm2_transcript,
)
from conceptscale.concepts.rules import SCOPES, Compare
from conceptscale.concepts.sets import validate_concepts
from conceptscale.data.schema import Schema
from conceptscale.data.simulated import KNOWN, simulate_air
from conceptscale.data.windows import make_training_windows
from conceptscale.experiments.protocols import load_public_dataset
from conceptscale.proposers.base import ProposalTask
from conceptscale.proposers.endpoint import Endpoint, EndpointError
from conceptscale.proposers.llm import MAX_CONTINUATIONS, extract_predicates
from conceptscale.proposers.prompt import DEFAULT_COUNTS, make_reply_schema, render_instruction, render_prompt
from conceptscale.proposers.structured import MAX_PROMPT_BYTES, MAX_RULES_PER_REQUEST

KEY = "sk-test-0123456789abcdef"
AIR = simulate_air(300)


def make_test_task(frame=AIR, target="pm25", known=KNOWN, lookback=24, horizon=8, sub_window=4, **hints):
    windows, _ = make_training_windows(frame, None, Schema.fit(frame, target, known), lookback, horizon)
    return ProposalTask(windows, sub_window, **hints)


@pytest.fixture(scope="module")
def task():
    return make_test_task(AIR[["pm25", "wind"]], known=["wind"])


def make_entry(name, channel="wind", test="< 1.5"):
    source = f"def matches(seg):\n    return seg.get('stats', {{}}).get({channel!r}, {{}}).get('mean', 0) {test}"
    return {"id": 0, "name": name, "description": f"It is {name}.", "category": "level", "function": source}


def make_answer(*entries):
    return json.dumps({"forecast_concepts": entries})


def make_completion(content, finish_reason="stop", **message):
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content} | message,
    }
    return 200, {"id": "1", "object": "chat.completion", "created": 0, "model": "scripted-1", "choices": [choice]}


def make_error(status, message):
    return status, {"error": {"message": message}}


CALM = make_entry("calm")
WINDY = make_entry("windy", test="> 2.5")
VALID_COMPLETION = make_completion(make_answer(CALM, WINDY))


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.headers.append(self.headers)
        step = server.script[min(len(server.requests), len(server.script)) - 1]
        if step == "hang":
            server.finished.wait()
        if step in ("hang", "disconnect"):
            return
        status, body = step(server.requests[-1]) if callable(step) else step
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if str(body).startswith("<") else "application/json")
        self.send_header("Retry-After", "0.001")
        self.end_headers()
        body = body if isinstance(body, str | bytes) else json.dumps(body)
        self.wfile.write(body.encode() if isinstance(body, str) else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    "Answers with each step of its `script` in turn, and then repeats the last."
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.script = [VALID_COMPLETION]
        server.requests = []
        server.headers = []
        server.finished = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.get_prompts = lambda: [request["messages"][0]["content"] for request in server.requests]
        server.make_proposer = lambda **settings: cs.LLMProposer(
            "scripted", **{"base_url": server.url, "counts": {"forecast": 2}, "retries": 0} | settings
        )
        # Even the client's default address is this server, so no test can reach another.
        variables = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY, "NO_PROXY": "127.0.0.1"}
        for name, value in (variables | {"CONCEPTSCALE_CACHE": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


def test_one_request_with_a_strict_schema(server, task):
    proposer = server.make_proposer(domain="A small town.", options={"temperature": 0})
    concepts = proposer.propose(task)
    assert concepts.names == ["calm", "windy"]
    assert (concepts["calm"].author, concepts["calm"].source) == ("scripted-1", CALM["function"])
    (record,) = concepts.provenance
    assert record["author"] == "scripted-1"
    assert (datetime.now(UTC).date() - datetime.fromisoformat(record["written"]).date()).days in (0, 1)
    schema = {"name": "concepts", "strict": True, "schema": make_reply_schema({"forecast": 2})}
    assert server.requests == [
        {
            "model": "scripted",
            "messages": [{"role": "user", "content": proposer.render_prompt(task)}],
            "response_format": {"type": "json_schema", "json_schema": schema},
            "temperature": 0,
        }
    ]


def test_a_repair_lists_the_rejections_with_their_reasons(server, task):
    code = make_entry("code") | {"function": "def matches(seg):\n    import os\n    return True"}
    bad = [
        make_entry("leak", "pm25", "> 40"),
        make_entry("typo", "wnd"),
        make_entry("rare", test="> 90"),
        make_entry("duplicate"),
        code,
        CALM,
    ]
    server.script = [
        make_completion(make_answer(CALM, *bad)),
        make_completion(make_answer(make_entry("typo", test="> 2"))),
    ]
    concepts = server.make_proposer(counts={"forecast": 7}, repairs=1).propose(task)
    reasons = ["at or after the origin", "Did you mean 'wind'", "0.0%", "same training", "An import", "Two concepts"]
    assert [reason for reason in reasons if reason not in server.get_prompts()[1]] == []
    assert server.get_prompts()[1].endswith("- 6 forecast_concepts")
    assert concepts.names == ["calm", "typo"]
    assert {drop.name for drop in concepts.dropped} == {"leak", "rare", "duplicate", "code"}
    assert concepts.provenance[0]["note"] == "2 of 7 concepts, from 2 request(s)."


def test_a_name_may_recur_in_another_list(server, task):
    server.script = [make_completion(json.dumps({"lookback_concepts": [CALM], "forecast_concepts": [CALM, WINDY]}))]
    proposer = server.make_proposer(counts={"lookback": 1, "forecast": 1})
    assert proposer.propose(make_test_task(lookback=8)).names == ["calm", "calm_forecast"]


def test_a_truncated_reply_is_kept_and_continued(server, task):
    server.script = [make_completion(make_answer(CALM, WINDY)[:-12], "length"), make_completion(make_answer(WINDY))]
    assert server.make_proposer(repairs=0).propose(task).names == ["calm", "windy"]
    assert server.get_prompts()[1].endswith('"calm"\nWrite exactly:\n- 1 forecast_concepts')


def test_a_reply_truncated_before_any_entry_halves_the_request(server, task):
    server.script = [make_completion(None, "length")]
    with pytest.raises(EndpointError, match="ran out of tokens"):
        server.make_proposer(counts={"forecast": 8}).propose(task)
    schemas = [request["response_format"]["json_schema"]["schema"] for request in server.requests]
    assert [schema["properties"]["forecast_concepts"]["maxItems"] for schema in schemas] == [8, 4, 2]


def test_continuations_are_bounded(server, task):
    server.script = [
        make_completion(make_answer(make_entry(f"c{n}", test=f"> {1.4 + n / 10}")), "length") for n in range(20)
    ]
    assert len(server.make_proposer(counts={"forecast": 20}, repairs=1).propose(task)) == MAX_CONTINUATIONS + 2


@pytest.mark.parametrize("content", ["Sorry.", "[1]", '{"forecast_concepts": 3}', make_answer(7, {}), '{"a":' * 5000])
def test_a_malformed_reply_raises_and_is_not_cached(server, task, content, tmp_path):
    server.script = [make_completion(content)]
    with pytest.raises(EndpointError, match="no usable concept in 2 request"):
        server.make_proposer(repairs=1).propose(task)
    assert list(tmp_path.rglob("*.json")) == []


def test_a_server_without_schemas_gets_simpler_response_formats(server, task):
    verbose_reply = (
        "<think>{maybe}</think>Sure {ok}!\n```json\n" + make_answer(CALM).replace("\\n", "\n") + "\n```\nDone."
    )
    unsupported = [make_error(400, "json_schema is not supported")] * 2 + [make_error(422, "unknown field")]
    server.script = [*unsupported, make_completion(verbose_reply), make_completion(make_answer(WINDY))]
    assert server.make_proposer().propose(task).names == ["calm", "windy"]
    formats = [request.get("response_format", {}).get("type") for request in server.requests]
    assert formats == ["json_schema", "json_schema", "json_object", None, None]


def test_transient_errors_are_retried(server, task):
    server.script = ["disconnect", make_error(429, "slow down"), make_error(503, "busy"), VALID_COMPLETION]
    assert len(server.make_proposer(retries=3).propose(task)) == 2
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (make_error(429, f"quota spent for {KEY}"), "rate limit"),
        (make_error(401, f"bad key {KEY[:12]}***"), "rejected the key"),
        (make_error(404, "no such model"), "Check model="),
        (make_error(400, "the context holds 10 tokens"), "context holds 10 tokens"),
        (make_error(500, f"crashed on {KEY}"), "crashed on"),
        (make_completion(None, refusal="I cannot help."), "I cannot help"),
        (make_completion("", "content_filter"), "content filter"),
        ((200, "<html>Sign in</html>"), "chat completion"),
        ((200, '{"choices": ['), "chat completion"),
        ((200, {"choices": []}), "chat completion"),
        ((200, {"error": {"code": 402, "message": f"no credit for {KEY}"}}), "no credit for"),
        ((200, {"choices": [], "error": "overloaded"}), "overloaded"),
        (make_completion("{", "error"), "finish_reason"),
        (make_completion([{"type": "refusal", "refusal": "Not that."}]), "Not that"),
        ((200, b'{"choices": [{"message": {"content": "\xff"}}]}'), "invalid UTF-8"),
        ((500, b"\xff crashed"), "crashed"),
        ("disconnect", "cannot be reached"),
        ("hang", "in time"),
    ],
)
def test_persistent_errors_are_described_without_the_key(server, step, message):
    server.script = [step]
    with pytest.raises(EndpointError, match=message) as raised:
        Endpoint("scripted", retries=0, timeout=0.2 if step == "hang" else 30).request_reply("Hello", {})
    assert KEY[:12] not in "".join(traceback.format_exception(raised.value))
    assert raised.value.__context__ is None


def test_a_key_is_sent_only_to_its_own_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-private")
    monkeypatch.setenv("OTHER_KEY", "another-key\n")
    for settings in [{}, {"base_url": server.url}, {"base_url": server.url, "key_variable": "OTHER_KEY"}]:
        Endpoint("scripted", **settings).request_reply("Hello", {})
    assert [sent["Authorization"] for sent in server.headers] == [f"Bearer {KEY}", "Bearer none", "Bearer another-key"]
    assert [sent["OpenAI-Organization"] for sent in server.headers] == ["org-private", None, None]


def test_a_key_reaches_no_file_log_or_copy(server, task, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server.script = [make_completion(make_answer(CALM | {"description": f"Your key is {KEY}."}, WINDY))]
    proposer = server.make_proposer(base_url=None)
    proposer.propose(task).to_json(tmp_path / "concepts.json")
    written = [file.read_text() for file in tmp_path.rglob("*.json")]
    assert len(written) == 2
    assert KEY not in str([written, caplog.text, proposer, proposer.get_params(), pickle.dumps(proposer)])
    assert clone(proposer).get_params() == copy.deepcopy(proposer).get_params() == proposer.get_params()


@pytest.mark.parametrize(
    "setting",
    [{"key_variable": KEY}, {"base_url": f"http://me:{KEY}@127.0.0.1"}, {"base_url": f"http://[::1]/?k={KEY}"}],
)
def test_a_pasted_key_is_rejected_without_being_quoted(setting):
    with pytest.raises(cs.InputError) as raised:
        cs.LLMProposer("scripted", **setting)
    assert KEY not in str(raised.value)
    proposer = cs.LLMProposer("scripted")
    model = cs.ConceptForecaster("pm25", concepts=proposer)
    with pytest.raises(cs.InputError):
        proposer.set_params(**setting)
    with pytest.raises(cs.InputError):
        model.set_params(**{f"concepts__{name}": value for name, value in setting.items()})
    assert KEY not in repr(model) + repr(proposer)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"counts": {"forcast": 2}}, "Did you mean 'forecast'"),
        ({"counts": {"forecast": -1}}, "whole number"),
        ({"counts": 5}, "counts must"),
        ({"repairs": -1}, "repairs="),
        ({"mode": "structure"}, "Did you mean 'structured'"),
        ({"domain": "caf\udce9"}, "not valid UTF-8"),
        ({"timeout": 0}, "timeout="),
        ({"columns": {"wnd": "m/s"}}, "Did you mean 'wind'"),
        ({"columns": ["wind"]}, "columns="),
        ({"options": {"stop": {1}}}, "options="),
        ({"key_variable": "UNSET_KEY"}, "UNSET_KEY holds no usable key"),
    ],
)
def test_invalid_parameters_send_nothing(server, task, setting, message):
    with pytest.raises(cs.InputError, match=message):
        server.make_proposer(**setting).propose(task)
    assert server.requests == []


def test_the_cache_replays_every_round_without_a_key(server, task, monkeypatch, tmp_path):
    server.script = [make_completion(make_answer(CALM)), make_completion(make_answer(WINDY)), VALID_COMPLETION]
    proposer = server.make_proposer(base_url=None)
    first = proposer.propose(task)
    with monkeypatch.context() as patch:
        patch.delenv("OPENAI_API_KEY")
        assert clone(proposer).propose(task) == first
    assert len(server.requests) == 2
    for change in [{"model": "other"}, {"domain": "Other."}, {"options": {"temperature": 1}}, {"cache": False}]:
        clone(proposer).set_params(**change).propose(task)
    for file in tmp_path.rglob("*.json"):
        file.write_text("{")
    assert proposer.propose(task).names == first.names
    assert len(server.requests) == 7


def test_an_unwritable_cache_loses_no_reply(server, task, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not cached"):
        assert len(server.make_proposer(cache=tmp_path / "file").propose(task)) == 2


def test_fit_sends_the_preview_and_only_when_asked(server, tmp_path):
    settings = {"target": "pm25", "known": ["wind"], "past": [], "lookback": 24, "horizon": 8}
    proposer = server.make_proposer()
    train = AIR.iloc[:240]
    validation = AIR.iloc[240:]
    cs.ConceptForecaster(**settings).fit(train, validation)
    model = cs.ConceptForecaster(**settings, concepts=proposer)
    preview = proposer.preview(model, train, validation.assign(pm25=validation["pm25"] * 9, wind=0.1))
    assert server.requests == []
    clone(model).fit(train, validation).save(tmp_path / "model")
    assert server.get_prompts() == [preview]
    assert list(cs.load(tmp_path / "model").concepts_["name"]) == ["calm", "windy"]


AMBIENT_VARIABLES = {
    "OPENAI_API_KEY": "secret-api",
    "OPENAI_ADMIN_KEY": "secret-admin",
    "OPENAI_ORG_ID": "secret-organization",
    "OPENAI_PROJECT_ID": "secret-project",
    "OPENAI_WEBHOOK_SECRET": "secret-webhook",
    "OPENAI_CUSTOM_HEADERS": "AUTHORIZATION: secret-a\nauthorization: secret-b\napi-key: secret-c\nCookie: secret-d\n"
    "User-Agent: secret-e\nX-Stainless-Retry-Count: secret-f\nContent-Type: secret-g",
}


@pytest.mark.parametrize(
    ("has_base_url", "key_variable", "expected"),
    [(True, None, "Bearer none"), (True, "GPT4_KEY", "Bearer named"), (False, "GPT4_KEY", "Bearer named")],
)
def test_no_ambient_variable_reaches_a_named_server(server, task, monkeypatch, has_base_url, key_variable, expected):
    for name, value in (AMBIENT_VARIABLES | {"GPT4_KEY": "named"}).items():
        monkeypatch.setenv(name, value)
    server.script = [make_error(503, "busy"), VALID_COMPLETION]
    base_url = server.url if has_base_url else None
    server.make_proposer(base_url=base_url, key_variable=key_variable, retries=1).propose(task)
    assert [headers.get_all("Authorization") for headers in server.headers] == [[expected]] * 2
    assert "secret" not in "".join(map(str, server.headers)) + str(server.requests)


@pytest.mark.parametrize("name", ["GPT4_KEY", "K8S_LLM_TOKEN", "KEY2", "_KEY", "APP__OPENROUTER_KEY"])
def test_ordinary_variable_names_are_accepted(name):
    assert cs.LLMProposer("scripted").set_params(key_variable=name).key_variable == name


@pytest.mark.parametrize("key", ["hf_" + "aB3" * 11, "0123456789ABCDEF" * 2])
def test_a_key_that_is_an_identifier_is_rejected(key):
    with pytest.raises(cs.InputError, match="never the key"):
        cs.LLMProposer("scripted", key_variable=key)


def test_text_chunks_are_joined_without_the_reasoning(server, task):
    text = make_answer(CALM, WINDY)
    reasoning = {"type": "thinking", "thinking": [{"type": "text", "text": make_answer(make_entry("draft"))}]}
    server.script = [make_completion([reasoning, *({"type": "text", "text": part} for part in (text[:9], text[9:]))])]
    assert server.make_proposer().propose(task).names == ["calm", "windy"]


@pytest.mark.parametrize(
    ("body", "request_count"),
    [
        ({"error": {"code": 502, "message": "upstream failed"}}, 2),
        ({"choices": [], "error": {"code": "429", "message": "upstream failed"}}, 2),
        ({"choices": [{"finish_reason": "error", "error": {"message": "upstream failed"}, "message": {}}]}, 2),
        ({"choices": None, "detail": "upstream failed"}, 2),
        ({"error": {"code": 402, "message": "upstream failed"}}, 1),
    ],
)
def test_an_error_with_status_200_is_retried_if_transient_and_never_cached(server, task, tmp_path, body, request_count):
    server.script = [(200, body)]
    with pytest.raises(EndpointError, match="upstream failed"):
        server.make_proposer(retries=1).propose(task)
    assert len(server.requests) == request_count
    assert list(tmp_path.rglob("*.json")) == []


def test_a_retry_recovers_from_an_error_with_status_200(server, task):
    server.script = [make_completion(make_answer(CALM), "error"), VALID_COMPLETION]
    assert server.make_proposer(retries=1, repairs=0).propose(task).names == ["calm", "windy"]


def test_array_bounds_are_removed_before_the_schema(server, task):
    server.script = [make_error(400, "For 'array' type, 'minItems' above 1 is unsupported"), VALID_COMPLETION]
    assert len(server.make_proposer().propose(task)) == 2
    bounded, unbounded = (json.dumps(request["response_format"]) for request in server.requests)
    assert "minItems" in bounded
    assert "json_schema" in unbounded and "function" in unbounded and "Items" not in unbounded


@pytest.mark.parametrize(
    "error",
    [
        {"message": "0 is unsupported", "param": "temperature"},
        {"message": "temperature must be 1"},
        {"message": "Unsupported parameter: 'top_k'"},
        {"message": "The request exceeds the context size"},
    ],
)
def test_a_bad_request_about_another_parameter_is_not_repeated(server, task, error):
    server.script = [(400, {"error": error})]
    with pytest.raises(EndpointError, match=error["message"]):
        server.make_proposer(options={"temperature": 0}, retries=3).propose(task)
    assert len(server.requests) == 1


def test_the_connect_timeout_stays_short(server, monkeypatch):
    timeouts = []
    monkeypatch.setattr(
        "conceptscale.proposers.endpoint._restore_error_status",
        lambda response: timeouts.append(response.request.extensions["timeout"]),
    )
    Endpoint("scripted", timeout=900).request_reply("Hello", {})
    assert [(timeout["connect"], timeout["read"]) for timeout in timeouts] == [(5, 900)]


def test_the_cache_key_includes_the_base_url_from_the_environment(server, task, monkeypatch):
    for url in (server.url, server.url, f"{server.url}/other"):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        server.make_proposer(base_url=None).propose(task)
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("token_count", "is_truncated"), [(4096, True), (2050, True), (1500, True), (6801, False), (0, False), (12, False)]
)
def test_a_truncated_prompt_is_detected_from_usage(server, tmp_path, token_count, is_truncated):
    server.script = [(200, VALID_COMPLETION[1] | {"usage": {"prompt_tokens": token_count}})]
    proposer = server.make_proposer()
    if is_truncated:
        with pytest.raises(EndpointError, match="OLLAMA_CONTEXT_LENGTH"):
            proposer.propose(make_test_task())
    else:
        assert len(proposer.propose(make_test_task())) == 2
    assert len(list(tmp_path.rglob("*.json"))) == (not is_truncated)


@pytest.mark.parametrize("estimator", ["ConceptForecaster", "ConceptTS"])
def test_preview_does_not_call_fit(server, estimator, monkeypatch):
    monkeypatch.delattr(next(base for base in getattr(cs, estimator).__mro__ if "fit" in vars(base)), "fit")
    model = getattr(cs, estimator)("pm25", known=["wind"], lookback=24, horizon=8)
    assert '"wind" | known ahead' in server.make_proposer().preview(model, AIR)
    assert server.requests == []


def test_preview_rejects_an_estimator_without_concepts():
    with pytest.raises(cs.InputError, match="has no concepts"):
        cs.LLMProposer("scripted").preview(cs.SaliencyForecaster("pm25"), AIR)


def make_rules(*rules):
    fields = ("statistic", "comparison", "percentile", "name")
    return make_completion(json.dumps({"rules": [dict(zip(fields, rule, strict=True)) for rule in rules]}))


def answer_from_schema(request):
    "Answer a structured request with distinct rules that its schema allows."
    array = request["response_format"]["json_schema"]["schema"]["properties"]["rules"]
    statistics = array["items"]["properties"]["statistic"]["enum"]
    sides = [("above", 75), ("below", 25), ("above", 90), ("below", 10)]
    return make_rules(*[(name, *side, "High PM2.5") for name in statistics for side in sides][: array["maxItems"]])


@pytest.mark.parametrize("estimator", ["ConceptForecaster", "ConceptTS"])
def test_structured_mode_fits_with_one_request_for_each_column(server, estimator):
    server.script = [answer_from_schema]
    proposer = server.make_proposer(mode="structured", counts=None, repairs=0)
    model = getattr(cs, estimator)("pm25", ["wind"], ["pressure"], lookback=24, horizon=8, steps=2, concepts=proposer)
    preview = proposer.preview(model, AIR)
    concepts = model.fit(AIR).concept_set_
    assert preview == "\n\n---\n\n".join(server.get_prompts())
    assert len(server.requests) == 3
    assert len(concepts) == 12
    assert concepts["High PM2.5"].rule.left.channel == "pm25"
    assert all(concept.name.startswith(concept.rule.left.channel) for concept in concepts.drop("High PM2.5"))


def test_structured_mode_repairs_duplicates_and_values_outside_the_schema(server, task):
    calm = ("mean", "below", 25, "Calm")
    server.script = [
        make_rules(calm, calm, ("median", "above", 75, "Windy")),
        make_rules(("Mean", "above", "90", "Calm"), ("change", "above", 90, "Rising wind")),
    ]
    concepts = server.make_proposer(mode="structured", counts={"forecast": 3}).propose(task)
    assert [concept.positive_rate for concept in concepts] == pytest.approx([0.25, 0.1, 0.1], abs=0.03)
    assert concepts.names[1].startswith("wind mean above")
    assert "Write 2 rules" in server.get_prompts()[1] and "mean below 25" in server.get_prompts()[1]
    assert concepts.provenance[0]["note"].startswith("3 of 5 structured rules were usable, from 2 request(s). 1 name")


def test_structured_mode_raises_and_caches_nothing_when_no_rule_is_usable(server, task, tmp_path):
    server.script = [make_rules(("mean", "near", 50, "Calm"))]
    with pytest.raises(EndpointError, match=r"no usable concept.*comparison"):
        server.make_proposer(mode="structured").propose(task)
    assert list(tmp_path.rglob("*.json")) == []


def test_a_sparse_column_is_offered_only_the_comparison_that_can_hold(server):
    table = AIR[["pm25"]].assign(rain=np.where(np.arange(len(AIR)) % 20 == 0, AIR["pressure"].mean(), 0))
    table["rain"] *= np.linspace(1, 2, len(table))
    server.script = [make_rules(("mean", "above", 50, "Rain"))]
    task = make_test_task(table, known=["rain"], sub_window=1)
    assert server.make_proposer(mode="structured").propose(task).names == ["Rain"]
    (request,) = server.requests
    assert '"enum": ["above"]' in json.dumps(request["response_format"])


def test_structured_mode_needs_a_known_column_for_forecast_counts(server):
    with pytest.raises(cs.InputError, match="known="):
        server.make_proposer(mode="structured").propose(make_test_task(known=[]))


def test_structured_prompts_are_bounded_for_any_text(server):
    names = ["目標" * 500, "\x01\n" * 500]
    table = AIR[["pm25", "wind"]].set_axis(names, axis=1)
    server.script = [answer_from_schema]
    columns = dict.fromkeys(names, "風" * 5000)
    proposer = server.make_proposer(mode="structured", counts={"forecast": 200}, domain="🌫" * 5000, columns=columns)
    assert len(proposer.propose(make_test_task(table, names[0], names[1:]))) >= MAX_RULES_PER_REQUEST
    assert len(server.requests) == 3
    assert max(len(prompt.encode()) for prompt in server.get_prompts()) <= MAX_PROMPT_BYTES


def test_the_recording_tool_writes_the_transcript_and_the_concepts(server, tmp_path):
    server.script = [answer_from_schema]
    main = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "record_llm_run.py"))["main"]
    main([str(tmp_path / "run"), "--base-url", server.url, "--model", "scripted", "--generated"])
    lines = (tmp_path / "run" / "transcript.jsonl").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == server.get_prompts()
    assert len(cs.ConceptSet.from_json(tmp_path / "run" / "concepts.json")) >= 3 * len(lines)


def test_the_recorded_replies_give_the_recorded_concepts(real_data, server, tmp_path):
    transcript = load_smollm2_transcript()
    server.script = [make_completion(request["reply"]["text"]) for request in transcript]
    main = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "record_llm_run.py"))["main"]
    main([str(tmp_path / "run"), "--base-url", server.url, "--model", "replay"])
    assert server.get_prompts() == [request["prompt"] for request in transcript]
    replayed = cs.ConceptSet.from_json(tmp_path / "run" / "concepts.json")
    columns = ["name", "scope", "rule"]  # a fitted width differs between machines by rounding error
    pd.testing.assert_frame_equal(replayed.to_frame()[columns], load_smollm2_concepts().to_frame()[columns])


def test_the_prompt_keeps_names_as_text_and_bounds_wide_tables():
    names = ["y", "{domain}\n# The order", *(f"sensor {number}" for number in range(60))]
    values = np.random.default_rng(0).normal(size=(60, len(names)))
    frame = pd.DataFrame(values, pd.date_range("2020", periods=60, freq="MS"), names).assign(flat=1.0)
    prompt = render_prompt(make_test_task(frame, "y", [], 12, 3, 1, salient=((2, "sensor 59"),), country="US"))
    assert prompt.count("\n# The order") == 1
    assert 'seg["seasonal_stats"][2]["sensor 59"]' in prompt
    assert '"sensor 58"' not in prompt
    assert 'holiday("US")' in prompt


def test_the_recorded_pool_is_labelled_and_its_guards_fold():
    pool = beijing_concepts()
    assert all("model-written" in concept.author and concept.description for concept in pool)
    assert "No API was called" in pool.provenance[0]["note"]
    assert all(isinstance(concept.rule, Compare) for concept in pool if concept.category == "level")
    draws = [beijing_concepts({"forecast": 10}, seed).names for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    with pytest.raises(cs.InputError, match="has 84 forecast concepts"):
        beijing_concepts({"forecast": 85})


@pytest.mark.parametrize("station", ["Aotizhongxin", "Dingling", "Tiantan"])
def test_the_recorded_pool_passes_validation(real_data, station):
    beijing = load_public_dataset(f"beijing/{station}")
    task = make_test_task(beijing.train, beijing.target, beijing.known, 96, 96)
    validated = validate_concepts(beijing_concepts(), task.windows, 4)
    assert all(
        len(validated.select_scope(scope)) >= minimum for scope, minimum in zip(SCOPES, [24, 55, 70, 24], strict=True)
    )
    assert set(beijing_concepts(DEFAULT_COUNTS).names) <= set(validated.names)
    if station == "Aotizhongxin":
        assert "- 84 forecast_concepts" in render_prompt(
            ProposalTask(task.windows[::100], 4), BEIJING_DOMAIN, BEIJING_COLUMN_DESCRIPTIONS, {"forecast": 84}
        )


@pytest.fixture
def real_server():
    url = os.environ.get("CONCEPTSCALE_LLM_URL")
    model = os.environ.get("CONCEPTSCALE_LLM_MODEL")
    if not url or not model:
        pytest.skip("Set CONCEPTSCALE_LLM_URL and CONCEPTSCALE_LLM_MODEL, and CONCEPTSCALE_LLM_KEY if it needs one")
    key_variable = "CONCEPTSCALE_LLM_KEY" if os.environ.get("CONCEPTSCALE_LLM_KEY") else None
    return {"model": model, "base_url": url, "key_variable": key_variable}


@pytest.mark.llm
def test_a_real_server_follows_the_schema(real_server):
    prompt = f"Name conditions of the weather, in a few words each.\n{render_instruction({'forecast': 2})}"
    reply = Endpoint(**real_server, options={"max_completion_tokens": 4000, "seed": 0}).request_reply(
        prompt, make_reply_schema({"forecast": 2})
    )
    print(reply)
    assert not reply.truncated
    assert len(extract_predicates(reply, "forecast")) == 2


@pytest.mark.llm
def test_a_real_server_reports_truncation(real_server):
    assert (
        Endpoint(**real_server, options={"max_completion_tokens": 16})
        .request_reply(render_instruction(DEFAULT_COUNTS), make_reply_schema(DEFAULT_COUNTS))
        .truncated
    )


@pytest.mark.llm
def test_a_real_model_gives_usable_structured_rules(real_server, tmp_path):
    task = make_test_task(simulate_air(1500)[["pm25", "wind", "pressure"]], known=["wind", "pressure"])
    proposer = cs.LLMProposer(
        **real_server,
        mode="structured",
        domain="Air pollution in a small town.",
        counts={"lookback": 3, "forecast": 6},
        options={"seed": 0, "temperature": 0},
        repairs=0,
        cache=tmp_path,
    )
    concepts = proposer.propose(task)  # raises EndpointError if no rule is usable
    print(concepts.to_frame().to_string(), *concepts.dropped, concepts.provenance, sep="\n")
    assert len(concepts) >= 0.8 * 9
    assert validate_concepts(concepts, task.windows, task.sub_window).names == concepts.names
    assert proposer.set_params(key_variable="UNSET_KEY").propose(task) == concepts
