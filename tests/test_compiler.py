"""The compiler against Python itself, on generated sources, and its errors on invalid sources."""

import builtins
import random
import re
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptscale.concepts.compiler import compile_rule
from conceptscale.concepts.descriptions import describe_rule
from conceptscale.concepts.evaluation import Evaluator, Segments
from conceptscale.concepts.rules import (
    MAX_NODES,
    SCOPES,
    TARGET,
    Calendar,
    Stat,
    deserialize_rule,
    serialize_rule,
    walk_nodes,
)
from conceptscale.concepts.sets import Concept, ConceptSet, validate_concepts
from conceptscale.data.schema import Schema
from conceptscale.data.windows import make_training_windows
from conceptscale.errors import InputError

LOOKBACK = 16
HORIZON = 8
SUB_WINDOW = 4
SEASON_OF_MONTH = [None, *["winter"] * 2, *["spring"] * 3, *["summer"] * 3, *["autumn"] * 3, "winter"]
WIND = "seg['stats']['wind']['mean']"


@cache
def make_frame():
    times = pd.date_range("2023-01-01", periods=1800, freq="5h")
    return pd.DataFrame(np.random.default_rng(0).normal(size=(1800, 3)), times, ["PM2.5", "wind", "rain"])


@cache
def make_windows():
    return make_training_windows(
        make_frame(), None, Schema.fit(make_frame(), "PM2.5", ["wind", "rain"]), LOOKBACK, HORIZON
    )[0]


def summarize_rows(rows):
    def compute_statistics(values):
        half = len(values) // 2
        return {
            "mean": values.mean(),
            "max": values.max(),
            "std": values.std(),
            "slope": np.polyfit(range(len(values)), values, 1)[0],
            "delta_half": values[half:].mean() - values[:half].mean(),
        }

    return {column: {k: float(v) for k, v in compute_statistics(rows[column].to_numpy()).items()} for column in rows}


def build_segment_dictionary(origin, start_offset, length, position):
    "Appendix G's dictionary for one segment, built from the frame with none of the package's code."
    past = make_frame().iloc[origin - LOOKBACK : origin]
    start = origin + start_offset
    rows = make_frame().iloc[start : start + length]
    cycles = next(count for count in range(1, 9) if start + length - 4 * count <= origin)
    return {
        "stats": summarize_rows(rows),
        "lookback_stats": summarize_rows(past),
        "lagged_stats": {2: summarize_rows(make_frame().iloc[start - 2 : start - 2 + length])}
        if start_offset >= 0
        else {},
        "seasonal_stats": {4: summarize_rows(make_frame().iloc[start - 4 * cycles :][:length])}
        if start_offset >= 0
        else {},
        "cross_channel_stats": {"target_corr_wind": float(past["wind"].corr(past["PM2.5"]))},
        "subwindow_idx": position,
        "time_context": {
            "start": rows.index[0],
            "end": rows.index[-1],
            "lookback_start": past.index[0],
            "lookback_end": past.index[-1],
            "season": SEASON_OF_MONTH[rows.index[0].month],
            "subwindow_idx": position,
        },
    }


@cache
def make_cases(scope):
    start_offsets, length = {
        "lookback": ([-16], 16),
        "lookback_sub_window": ([-16, -12, -8, -4], 4),
        "forecast": ([0, 4], 4),
        "forecast_global": ([0], 8),
    }[scope]
    windows = make_windows()[:: 31 * len(start_offsets)]
    dictionaries = [
        [build_segment_dictionary(row, start_offset, length, index) for index, start_offset in enumerate(start_offsets)]
        for row in windows.origins
    ]
    return Evaluator(windows, Segments.from_scope(scope, LOOKBACK, HORIZON, SUB_WINDOW)), dictionaries


class SourceGenerator:
    "Generates random rule sources, in the many forms that language models write."

    def __init__(self, seed, scope):
        self.choose = random.Random(seed).choice
        self.scope = scope
        self.lines = []

    def generate_lookup(self, *path):
        text = self.choose(["seg", "(seg or {})"])
        for key in path[:-1]:
            text = self.choose([f"{text}[{key!r}]", f"{text}.get({key!r}, {{}})", f"({text}.get({key!r}) or {{}})"])
        return text + self.choose([f"[{path[-1]!r}]", f".get({path[-1]!r})", f".get({path[-1]!r}, 0)"])

    def generate_assignment(self, text):
        name = f"value_{len(self.lines)}"
        guard = self.choose(["", "", f"\n    if {name} is None:\n        return False"])
        self.lines.append(f"{name} = {text}{guard}")
        return name

    def generate_statistic(self):
        name = self.choose(["mean", "max", "std", "slope", "delta_half"])
        paths = [("stats", "wind", name), ("stats", "rain", name), ("lookback_stats", "PM2.5", name)]
        if self.scope.startswith("forecast"):
            paths += [("lagged_stats", 2, "wind", name), ("seasonal_stats", 4, "PM2.5", name)]
        text = self.generate_lookup(*self.choose([*paths, ("cross_channel_stats", "target_corr_wind")]))
        return self.choose([text, f"float({text})", f"({text} or 0)", f"({text} or -99.0)"])

    def generate_number(self, depth):
        if not depth:
            return self.generate_statistic()
        a = self.generate_number(depth - 1)
        b = self.choose([self.generate_statistic(), "0.3", "-2", "(1 + 0.5)"])
        forms = [f"({a} {op} {b})" for op in "+-*/"] + [f"abs({a})", f"-{a}", f"min({a}, {b})", f"max([{a}, {b}, 0])"]
        text = self.choose([*forms, f"sum([{a}, {b}, 1])"])
        return self.generate_assignment(text) if self.choose([0, 1]) else text

    def generate_calendar_condition(self):
        timestamp = self.generate_lookup(
            "time_context", self.choose(["start", "end", "lookback_start", "lookback_end"])
        )
        season = self.generate_lookup("time_context", "season")
        op = self.choose(["<", "<=", ">", ">=", "==", "!="])
        return self.choose(
            [
                f"{timestamp}.hour {op} 12",
                f"int(str({timestamp})[11:13]) in range(6, 15)",
                f"str({timestamp})[5:7] in ('12', '01', '06')",
                f"str({timestamp})[8:10] {op} '15'",
                f"int(str({timestamp}).split(' ')[1].split(':')[0]) {op} 7",
                f"{timestamp}.month not in [1, 2, 3, 7, 11, 12]",
                f"{timestamp}.weekday() {op} 4",
                f"{season} in {{'winter', 'autumn'}}",
                f"({season} or '').lower() != 'summer'",
                f"{self.generate_lookup('subwindow_idx')} {op} 1",
            ]
        )

    def generate_condition(self, depth):
        if depth:
            a = self.generate_condition(depth - 1)
            b = self.generate_condition(0)
            c = self.generate_condition(0)
            forms = [f"({a} and {b})", f"({a} or {b} and {c})", f"(not {a})", f"({a} if {b} else {c})"]
            return self.choose([*forms, f"any([{a}, {b}])", f"all(({a}, {c}))", f"(bool({a}) | bool({b}))"])
        x = self.generate_number(self.choose([0, 1, 2]))
        y = self.generate_number(0)
        op = self.choose(["<", "<=", ">", ">="])
        forms = [f"{x} {op} 0.21", f"-0.13 {op} {x}", f"-0.4 < {x} <= {y} + 0.17", f"{y} is not None and {y} {op} 0.5"]
        forms += [
            f"{y} and {y} {op} 0.1",
            f"({x} if {y} > 0 else 0.3) {op} 0.11",
            self.generate_calendar_condition(),
            self.generate_calendar_condition(),
        ]
        return f"({self.choose(forms)})"

    def generate_source(self):
        if self.choose([0, 0, 1]):
            early = self.generate_condition(0)
            self.lines.append(f"if {early}:\n        return {self.choose([True, False])}")
        last = self.generate_condition(self.choose([0, 1, 1, 2]))
        return "\n    ".join(["def matches(seg):", *self.lines, f"return {last}"])


@settings(max_examples=300)
@given(st.integers(), st.sampled_from(SCOPES))
def test_a_compiled_rule_agrees_with_python(seed, scope):
    source = SourceGenerator(seed, scope).generate_source()
    evaluator, dictionaries = make_cases(scope)
    exec(source, namespace := {})
    expected = [[bool(namespace["matches"](seg)) for seg in window] for window in dictionaries]
    rule = compile_rule(source, scope)
    assert evaluator.compute_labels(rule).tolist() == expected, source
    assert deserialize_rule(serialize_rule(rule)) == rule


def make_function(*lines):
    return "\n    ".join(["def matches(seg):", *lines])


@pytest.mark.parametrize(
    "source",
    [
        make_function(f"return {WIND} > 2"),
        make_function("return ((seg.get('stats') or {}).get('wind') or {}).get('mean', float('-inf')) > 2.0"),
        make_function('"Windy."', f"v = {WIND}", "return v is not None and v == v and v > 2"),
        make_function(f"v = {WIND}", "return bool(v and v > 2)"),
        make_function(f"v = {WIND}", "return isinstance(v, (int, float)) and not (v is None) and 2 < v"),
        make_function(f"v = {WIND}", "return False if v is None else float(v or -1) > 2"),
        make_function(f"v, limit = {WIND}, 4 / 2", "if v > limit:", "    return True", "return False"),
        make_function("s = seg.get('stats')", "if not s: return False", "return 'wind' in s and s['wind']['mean'] > 2"),
        make_function("try:", f"    return ({WIND} > 2) is True", "except (KeyError, TypeError):", "    return False"),
        f"def matches(seg: dict) -> bool:\r\n\treturn {WIND} > 2  # windy",
        f"```python\n{make_function(f'return {WIND} > 2')}\n```",
        f"lambda seg: {WIND} > 2",
        "  wind > 2",
        "mean(wind) > 2",
        "mean('wind', lag=0) > 2",
    ],
)
def test_constant_folding_removes_guards(source):
    assert compile_rule(source) == (Stat("wind") > 2)


@pytest.mark.parametrize(
    "hour",
    [
        "start.hour",
        "start['hour']",
        "(start or {}).get('hour', -1)",
        "int(start[11:13])",
        "int(str(start or '')[-8:-6])",
        "int(start.split('T')[1][:2])",
        "int(start.split()[1].split(':')[0])",
        "(start.hour if hasattr(start, 'hour') else None)",
        "(int(start[11:13]) if isinstance(start, str) and len(start) >= 13 and 'T' in start else -1)",
        "seg['time_context']['hour']",
    ],
)
def test_a_timestamp_supports_every_access_form(hour):
    source = make_function("start = seg.get('time_context', {}).get('start')", f"return {hour} >= 7")
    assert compile_rule(source) == (Calendar("hour") >= 7)


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        ("mean('PM2.5', lag=24) > 80", Stat("PM2.5", lag=24) > 80),
        ("max(wind, span=3, lag=-2) > 1", Stat("wind", "max", lag=-2, span=3) > 1),
        ("mean(target, lag=24, seasonal=True) > 1", Stat(TARGET, lag=24, seasonal=True) > 1),
        ("last(target, over='lookback') > 1", Stat(TARGET, "last", anchor="lookback") > 1),
        ("range(wind) > 1", Stat("wind", "range") > 1),
        ("correlation(wind, 'rain') > 0", Stat("wind", "correlation", other="rain") > 0),
        ("wd == 'NW'", Stat("wd=NW") > 0.5),
        ("holiday('US')", Calendar("holiday", country="US") > 0.5),
        ("(wind > 1) & (rain > 0)", (Stat("wind") > 1) & (Stat("rain") > 0)),
        ("(wind or 99) < 1", Stat("wind") < 1),
    ],
)
def test_one_line_rules_compile(source, rule):
    assert compile_rule(source) == rule


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "one plain function"),
        ("import os", "import"),
        ("__import__('os').getcwd()", "not allowed"),
        ("().__class__", ".__class__"),
        ("wind > 1 if True else exec('1')", "exec()"),
        (make_function("for c in seg: pass", "return True"), "loop"),
        (make_function("return any(v > 1 for v in seg)"), "comprehension"),
        (make_function("return seg.pop('stats')"), ".pop()"),
        (make_function("seg['stats'] = 1", "return True"), "cannot assign"),
        (make_function("return wind > 1"), "'wind' is not defined"),
        (make_function("return seg.get('forecast_stats', {})"), "no key 'forecast_stats'"),
        (make_function("return seg['stats']['wind'].get('avg', 0) > 1"), "no key 'avg'"),
        (make_function("return seg['stats']['wind'] > 1"), "seg['stats']['wind']"),
        (make_function("return seg['time_context']['start'][11:14] == '07'"), "timestamp text"),
        (make_function("abs = 1", f"return abs({WIND}) > 1"), "cannot make the call"),
        (make_function("try:", f"    return {WIND} > 1", "except Exception:", "    return True"), "statement 'try:'"),
        (make_function(f"{WIND} > 1"), "statement"),
        (make_function("return True"), "always True"),
        ("@cache\n" + make_function("return True"), "one plain function"),
        ("def matches(seg, limit=1): return True", "exactly one argument"),
        ("wind ** 9 ** 9 > 1", "'**'"),
        ("'a' * 999999999999 == wind", "finite numbers"),
        ("wind > 1e200 * 1e200", "finite numbers"),
        ("wind > " + "9" * 5000, "not valid Python"),
        ("wind / 0 > 1", "divides by zero"),
        ("int(wind) == 1", "int()"),
        ("season > 'spring'", "'==' or 'in'"),
        ("season == 1", "is text"),
        ("wind > 1 & rain > 0", "parentheses"),
        ("mean(wind, 24) > 1", "lag=24"),
        ("mean(wind, lags=24) > 1", "lags="),
        ("mean(wind, lag=1.5) > 1", "must be an integer"),
        ("hour in range(1000000)", "at most"),
        ("wind > 1\0", "not valid Python"),
        (None, "must be text"),
    ],
)
def test_unsupported_source_raises_an_error_that_names_it(source, message):
    with pytest.raises(InputError, match=re.escape(message)):
        compile_rule(source)


@pytest.mark.parametrize(
    "source",
    [
        make_function(f"a = {WIND}", *["a = a * a"] * 300, "return a > 1"),
        make_function(f"a = {WIND}", *["a = a + 1"] * 300, "return a > 1"),
        make_function("a = 1", *["a = (a, a)"] * 300, "return seg[a]"),
        make_function(f"w = a = {WIND}", *[f"a = a if w > {n} else a" for n in range(200)], "return a > 1"),
        make_function(f"w = {WIND}", "a = w > 0", *[f"a = a if w > {n} else not a" for n in range(200)], "return a"),
        make_function(f"w = {WIND}", *[f"if w > {n}: a = 1" for n in range(19)], "return w > 1"),
        make_function(f"w = {WIND}", *[f"if w > {n}: pass" for n in range(300)], "return w > 1"),
        " or ".join(f"wind > {n}" for n in range(500)),
        "wind" + " + 1" * 1900,
        "(" * 3000 + "wind" + ")" * 3000,
        "not " * 1900 + "wind",
        "wind > 1" + " " * 10_000,
    ],
    ids=range(12),
)
def test_size_and_depth_are_bounded(source):
    with pytest.raises(InputError, match=r"more than|too many|limit|not valid Python"):
        compile_rule(source)


def test_nothing_is_executed(monkeypatch, tmp_path):
    marker = tmp_path / "ran"
    with monkeypatch.context() as patch:
        for name in ("eval", "exec"):
            patch.delattr(builtins, name)
        rule = compile_rule(make_function(f"return {WIND} > 2"))
        with suppress(InputError):
            compile_rule(make_function(f"return seg.get('stats', open({str(marker)!r}, 'w'))['wind']['mean'] > 2"))
    assert rule == (Stat("wind") > 2)
    assert not marker.exists()


TOKEN = re.compile(r"'[^']*'|\w+(?:\.\d+)?|\s+|.")
REPLACEMENT_TOKENS = (
    "None True {} [] () 1e308 -1 0 '' 'T' 'mean' seg float dict len range str hour . , : [ ] ( ) * ** = in is not or if"
)


def mutate_source(seed):
    choose = random.Random(seed).choice
    tokens = TOKEN.findall(
        choose([SourceGenerator(seed, "forecast").generate_source(), "max(wind, lag=2) > len(season) or hour in [1]"])
    )
    for _ in range(choose([1, 1, 2, 3])):
        position = choose([index for index, token in enumerate(tokens) if token.strip()])
        similar_tokens = [token for token in tokens if token[:1].isalnum() == tokens[position][:1].isalnum()]
        tokens[position] = choose([choose(REPLACEMENT_TOKENS.split()), choose(similar_tokens), ""])
    return "".join(tokens)


def test_fuzzed_sources_compile_or_are_rejected():
    compiled = 0
    for seed in range(2000):
        try:
            rule = compile_rule(mutate_source(seed))
        except InputError:
            continue
        compiled += 1
        assert len(list(walk_nodes(rule))) <= MAX_NODES
        assert describe_rule(rule)
    assert 20 < compiled < 1000


@given(st.text(max_size=60))
def test_arbitrary_text_compiles_or_is_rejected(source):
    with suppress(InputError):
        assert deserialize_rule(serialize_rule(rule := compile_rule(source))) == rule


def test_leaks_are_found_on_the_rule_and_not_in_the_text():
    disguised = make_function("key = '\\x50M2.5'", "s = seg['stats']", "return s[key]['mean'] > 0")
    mentioned = make_function("# PM2.5 falls in wind", "unused = seg['stats']['PM2.5']", f"return {WIND} > 0")
    inherited = make_function("return seg['cross_channel_stats']['target_corr_wind'] > 0")
    proposed = ConceptSet(
        map(Concept, ["disguised", "mentioned", "inherited"], [disguised, mentioned, inherited], strict=True)
    )
    validated = validate_concepts(proposed, make_windows(), SUB_WINDOW)
    assert validated.names == ["mentioned", "inherited"]
    assert "at or after the origin" in validated.dropped[0].reason


def test_a_division_by_zero_does_not_hold():
    evaluator, _ = make_cases("forecast")
    assert not evaluator.compute_labels(compile_rule("wind / (rain - rain) > 0")).any()


def test_empty_and_missing_lists_load():
    entry = {
        "id": 0,
        "name": "windy",
        "description": "",
        "category": "",
        "function": make_function(f"return {WIND} > 2"),
    }
    assert ConceptSet.from_dict({"lookback_concepts": [], "forecast_concepts": [entry]}).names == ["windy"]
