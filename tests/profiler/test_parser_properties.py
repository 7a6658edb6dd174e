"""Whatever is written reads back, however it is saved. Whatever is damaged gets a message."""

import csv
import io
from itertools import accumulate, pairwise

import pytest
from format_samples import GRAPH, POINTS, imb, in_seconds, nccl, nccl_json, node, osu, seeded, table
from hypothesis import given
from hypothesis import strategies as st

from ascwfbp.profiler.formats import read_layers, read_network
from ascwfbp.profiler.formats.files import read_file
from ascwfbp.profiler.formats.timings import Timings
from ascwfbp.solver import Network

PREFIXES = [
    "",
    "    ",
    "0: ",
    "[1,0]<stdout>:",
    "[0] ",
    "[default0]:",
    "gpu-node.7: ",
    "worker-1  | ",
    "2031-05-04T10:00:00.123Z [1,0]<stdout>:",
    "Sun May  4 10:00:00 2031<stdout>:",
    "\x1b[36m[pod/a/b]\x1b[0m ",
]
NOISE = ["", "...", "host:1:2 [0] NCCL INFO 16 coll channels", "[1700.5] [h:1:0] UCX WARN 3 of 4"]

times = st.integers(1, 10**8).map(lambda hundredths: hundredths / 100)
points = st.dictionaries(st.integers(0, 2**34), times, min_size=1, max_size=12).map(
    lambda by_size: sorted(by_size.items())
)
layers = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 9999), st.integers(0, 10**9)),
    min_size=1,
    max_size=10,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "input"


def save(draw, path, lines):
    ending = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]))
    title = draw(st.sampled_from([[], ["Measured on Tuesday", ""]]))
    path.write_bytes("".join(line + ending for line in title + lines).encode(encoding))
    return path


def as_a_log(draw, content):
    prefix = draw(st.sampled_from(PREFIXES))
    case = draw(st.sampled_from([str, str.upper, str.lower]))
    lines = []
    for line in case(content).splitlines():
        lines += [line, *draw(st.lists(st.sampled_from(NOISE), max_size=1))]
    return [prefix + line for line in lines]


def as_a_sheet(draw, rows):
    delimiter, mark = draw(st.sampled_from([",.", ";,", ";.", "\t,", "\t.", "|."]))
    order = draw(st.permutations(range(len(rows[0]))))
    output = io.StringIO()
    writer = csv.writer(output, delimiter=delimiter, quoting=draw(st.sampled_from([0, 1])))
    writer.writerow(draw(st.sampled_from([str.title, str.upper]))(rows[0][i]) for i in order)
    for row in rows[1:]:
        cells = [f"{c:.2f}".replace(".", mark) if isinstance(c, float) else c for c in row]
        writer.writerow(cells[i] for i in order)
        writer.writerows([[""] * len(row)] * draw(st.integers(0, 1)))
    return output.getvalue().splitlines()


def check_layers(workload, rows):
    """Rows are (forward, backward, bytes), with times in hundredths of a millisecond."""
    needed = [0, *accumulate(row[0] for row in rows)]
    ready = [needed[-1] + sum(row[1] for row in rows[i:]) for i in range(len(rows))]
    expected = [(row[2], ready[i], needed[i]) for i, row in enumerate(rows) if row[2]]
    found = [
        (g.bytes, round(g.ready_seconds * 1e5), round(g.needed_seconds * 1e5))
        for g in workload.gradients
    ]
    assert found == expected[::-1]
    assert workload.compute_seconds == pytest.approx(ready[0] / 1e5)


@pytest.mark.parametrize("tool", [nccl, osu, imb])
@seeded
@given(points, st.data())
def test_benchmarks_read_back(path, tool, points, data):
    found = read_file(save(data.draw, path, as_a_log(data.draw, tool(points)))).value
    assert (found.points, found.ranks) == (in_seconds(points), None if tool is osu else 4)


@seeded
@given(points, st.data())
def test_tables_of_times_read_back(path, points, data):
    sheet = as_a_sheet(data.draw, [("size (bytes)", "time (us)"), *points])
    assert read_file(save(data.draw, path, sheet)).value.points == in_seconds(points)


@seeded
@given(layers, st.data())
def test_tables_of_layers_read_back(path, rows, data):
    cells = [(f'a;"b",{i}', f / 100, b / 100, size) for i, (f, b, size) in enumerate(rows)]
    sheet = as_a_sheet(data.draw, [("name", "forward_ms", "backward_ms", "bytes"), *cells])
    check_layers(read_layers(save(data.draw, path, sheet)), rows)


@seeded
@given(layers, st.data())
def test_graphs_read_back_in_any_order(path, rows, data):
    numbers = data.draw(st.permutations(range(len(rows))))
    lines = [
        node(number, "Conv(1, 2)", f / 100, b / 100, size)
        for number, (f, b, size) in zip(numbers, rows, strict=True)
    ]
    lines += [f"\tnode{source} -- node{target}\n" for source, target in pairwise(numbers)]
    content = "".join(data.draw(st.permutations(lines)))
    workload = read_layers(save(data.draw, path, as_a_log(data.draw, content)))
    check_layers(workload, rows)
    path.write_text(workload.to_json(), encoding="utf-16")
    assert read_layers(path) == workload


@seeded
@given(points)
def test_a_network_never_charges_more_than_was_measured(path, points):
    points = [(size + 4096, time) for size, time in [*points, (2**35, 10**6)]]
    path.write_text(table(points))
    network = read_network(path)
    for size, seconds in in_seconds(points):
        assert 0 < network.link(size) <= seconds * (1 + 1e-9)
        assert network.alone(size) <= seconds * (1 + 1e-9)


SAMPLES = [nccl(), osu(), imb(), table(), GRAPH, "name,bytes,backward_ms\na,4,1.5\nb,8,2\n"]


@pytest.mark.parametrize(
    "content", [*SAMPLES, nccl_json(), Network.linear(1, 1, 1).to_json()], ids=len
)
@seeded
@given(st.data())
def test_damage_gets_a_message_that_names_the_file(path, content, data):
    start = data.draw(st.integers(0, len(content)))
    stop = data.draw(st.sampled_from([start, start + 1, start + 9, len(content)]))
    junk = data.draw(st.text('\n\0 #-,.;"e0 9\u00b2\u0663x{', max_size=4))
    path.write_text(content[:start] + junk + content[stop:], encoding="utf-8")
    try:
        found = read_file(path).value
    except ValueError as error:
        assert str(error).startswith(f"{path}: ")
    else:
        assert not isinstance(found, Timings) or min(map(min, found.points)) >= 0


@pytest.mark.parametrize("tool", [nccl, osu, imb])
def test_no_cut_gives_a_wrong_point(path, tool):
    content = tool()
    whole = in_seconds(POINTS)
    for stop in range(content.index("50.25"), len(content)):
        path.write_text(content[:stop])
        try:
            points = read_file(path).value.points
        except ValueError as error:
            assert "line " in str(error)
        else:
            assert points == whole[: len(points)], content[:stop]
