"""A simulated job's report as a page, as text and as metrics."""

import copy
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from heteps import HetepsError
from heteps.cli.report import report as command
from heteps.config.units import show_bytes
from heteps.monitoring import report_file
from heteps.monitoring.html import axes, charts, page
from heteps.monitoring.prometheus import Collector
from heteps.monitoring.text import plan_lines, status_lines
from heteps.protocol.status import LARGEST, to_json
from heteps.testing import Fault, SimulatedCluster
from tests.support.counting_table import counting_rows
from tests.support.simulated_jobs import count

SPEEDS = {"fast": 400, "slow": 100}
MARKUP = "<script>x</script>\"'><img src=x>&amp; {{ 7 * 7 }} [bold]\\n"
FIRST_KEYS = {
    "servers": ("name", "bytes"),
    "workers": ("name", "examples", "pushes", "staleness_mean", "staleness_max"),
    "epochs": ("epoch", "examples", "seconds"),
}


def typed(status):
    return report_file.parse(status, "run.json")


@pytest.fixture(scope="module")
def recorded():
    zeros = {"w": np.zeros(64, "float32")}
    cluster = {"servers": {"server": {"replicas": 2}}, "workers": {name: {"batch_size": 20} for name in SPEEDS}}
    simulated = SimulatedCluster(cluster, speed=SPEEDS, faults=[Fault("kill", "slow", at=4)])
    return json.loads(to_json(typed(simulated.train(lambda *_: zeros, zeros, 3000, batch_size=20, epochs=2).report)))


@pytest.fixture
def status(recorded):
    return copy.deepcopy(recorded)


class Page(HTMLParser):
    def __init__(self, status):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.source = page.draw(typed(status)).decode()
        self.feed(self.source)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, *(name for name, _ in attributes)))
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def samples(status):
    registry = CollectorRegistry()
    registry.register(Collector(lambda: status and typed(status)))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_the_page_needs_nothing_else_and_tells_of_the_fault(status):
    drawn = Page(status)
    assert drawn.links == ["data:,"]
    assert not re.search(r"<script|url\(|@import", drawn.source)
    assert all(text in drawn.text for text in (status["bottleneck"]["text"], status["events"][0]["text"], "6,000"))
    assert re.search(r'<rect class="lost".*slow-0: lost', drawn.source)


def test_the_throughput_has_the_heights_of_the_workers_speeds(status):
    chart = charts.throughput(typed(status))

    def top(name, seconds):
        path = next(shape.path for shape in chart.shapes if shape.name == name)
        points = [tuple(map(float, point.split(","))) for point in path[1:-1].split()]
        return next(y for x, y in points if x >= chart.x.at(seconds))

    highest = [min(top(f"{name}-0", seconds) for name in SPEEDS) for seconds in (2.2, 6.2)]
    assert highest == pytest.approx([chart.y.at(500), chart.y.at(400)], abs=15)


def test_users_text_stays_text(status):
    def with_text(text):
        changed = json.loads(json.dumps(status).replace("slow-0", json.dumps(text)[1:-1]))
        changed["epochs"][0]["logs"] = {text: 1.0}
        changed["servers"][0] |= {"host": text, "reason": text, "device": text, "state": text}
        changed["history"]["states"]["fast-0"][0][1] = text
        return changed | {"name": text, "error": text, "state": text, "tables": [{"name": text, "rows": 1, "bytes": 4}]}

    drawn = Page(with_text(MARKUP))
    assert drawn.tags == Page(with_text("x" * len(MARKUP))).tags
    assert f"{MARKUP}: heteps report" in drawn.texts
    assert samples(with_text(MARKUP))["heteps_table_rows", MARKUP] == 1


def test_a_report_of_another_release_opens(status):
    early = {key: status[key] for key in ("format", "name", "state", "seconds")}
    early |= {part: [{key: each[key] for key in keys} for each in status[part]] for part, keys in FIRST_KEYS.items()}
    assert all(word in Page(early).text for word in ("fast-0", "server-1", "by epoch", "6,000"))
    assert Page(status | {"added_later": [1]}).source == Page(status).source


def places(value, path=()):
    yield path
    items = value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    for key, item in items:
        yield from places(item, (*path, key))


@settings(max_examples=60, deadline=None)
@given(
    st.data(), st.sampled_from([None, 0, -1, 1e-320, 1e99, 1e308, 10**400, float("nan"), "", "\ud800", [], {}, True])
)
def test_any_damage_gives_a_page_or_a_clear_error(recorded, data, value):
    holder = damaged = copy.deepcopy(recorded)
    *path, last = data.draw(st.sampled_from(list(places(recorded))[1:]))
    for key in path:
        holder = holder[key]
    holder[last] = value
    try:
        drawn = page.draw(report_file.parse(damaged, "run.json"))
    except HetepsError as error:
        assert str(error).startswith("run.json ")
    else:
        assert not re.search(rb"\b(nan|inf)\b", drawn)


@given(st.lists(st.floats(-LARGEST, LARGEST), min_size=1))
def test_an_axis_holds_its_values(values):
    axis = axes.of_values(values, charts.BOTTOM)
    margin = 1e-9 * (axis.high - axis.low)
    assert axis.low - margin <= min(values) and max(values) <= axis.high + margin
    assert 2 <= len(axis.ticks) <= 8


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b" \n", "is empty"),
        (b'{"format": 1,\n"na', "cut short at line 2"),
        (b'{"format": 1}\n{"format": 1}', "more after its JSON, at line 2"),
        (b"PK\x03\x04\xff\xfe", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b"[1]", "not a report of heteps"),
        (b'{"format": 1, "files": {}}', "not a report of heteps"),
        (b'{"format": 2, "workers": []}', "a later heteps"),
        (b'{"format": 1, "servers": [], "workers": []}', "is a plan"),
        (b'{"format": 1, "name": "a", "state": "failed", "seconds": -1, "workers": []}', "damaged at 'seconds'"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_and_leaves_no_page(tmp_path, content, problem):
    if content:
        (tmp_path / "run.json").write_bytes(content)
    with pytest.raises(HetepsError, match=problem):
        command(tmp_path / "run.json")
    assert not (tmp_path / "run.html").exists()


def test_the_page_goes_nowhere_that_it_must_not(tmp_path, status):
    (file := tmp_path / "run.html").write_text(json.dumps(status))
    for output, problem in [(None, "would overwrite"), (tmp_path, "Cannot write"), (file / "x", "Cannot write")]:
        with pytest.raises(HetepsError, match=problem):
            command(file, output)
    assert json.loads(file.read_text()) == status


def test_a_narrow_terminal_keeps_the_figures_that_matter(status):
    wide, narrow = status_lines(typed(status)), status_lines(typed(status | {"events": []}), 80)
    assert max(map(len, narrow)) <= 80 < max(map(len, wide))
    assert status["bottleneck"]["text"] in " ".join(narrow)
    heads = next(line for line in narrow if line.startswith("worker ")).split()
    assert {"device", "batch", "rate", "staleness", "input", "compute", "exchange"} <= set(heads)


def test_the_speedup_is_a_gauge_once_it_is_known(status):
    assert samples(status)["heteps_speedup",] == status["speedup"]
    assert ("heteps_speedup",) not in samples(status | {"speedup": None})


def test_a_process_without_the_job_says_only_that():
    assert samples(None) == {("heteps_reporting",): 0}


def test_embedding_tables_show_everywhere():
    servers = {"big": {"memory": "9Mi"}, "small": {"memory": "3Mi"}}
    with counting_rows(width=250):
        status = count(SimulatedCluster({"servers": servers, "workers": {"w": {}}}), examples=1200, epochs=1).report
    big = status["servers"][0]
    held, text, found = show_bytes(big["table_bytes"]), "\n".join(status_lines(typed(status))), samples(status)
    assert big["table_share"] == pytest.approx(0.75, abs=0.03)
    assert re.search(rf"^big-0 .*% +{big['table_share']:.1%} ", "\n".join(plan_lines(typed(status))), re.MULTILINE)
    assert "only rows" in plan_lines(typed(status))[3] and "unused" not in Page(status).text
    for shown in (text, Page(status).text):
        assert re.search(r"counters\s+1,200\s", shown) and held in shown
    assert found["heteps_table_rows", "counters"] == 1200
    assert found["heteps_server_table_bytes", "big-0"] == pytest.approx(0.75 * 1200 * 1020, rel=0.1)
