"""`report.html` as a user meets it, in Chromium and Firefox, wide and narrow."""

import socket
from itertools import combinations

import pytest

import opbase as ob
from hwmodel.program.instructions import Pipe
from opbase.frontends.modules import ModuleCost
from opbase.frontends.result import RunResult, VariantResult, result_of
from opbase.reporting.activity.pipes import busy_ratio
from opbase.reporting.display.overview import Chart, Overview, Rows, Series
from opbase.reporting.page.render import write_overview, write_page
from opbase.reporting.runs.summary import explanations

POLICY = """<meta http-equiv="Content-Security-Policy" content="default-src 'none'">"""
NAMES = ["a long shared prefix, <b>矩阵</b></script>", "a long shared prefix, on the other chip"]
TIMELINE, UTILIZATION = "article .timeline", "article .utilization"
MENU = "article select"
widths = pytest.mark.parametrize("width", [1366, 500])


@pytest.fixture(scope="module")
def result():
    """Matmuls and vector kernels in turn, and then a host that works a twentieth of the time."""
    variants = {}
    for name, chip in zip(NAMES, ["ascend910b2", "ascend910b4"], strict=True):
        with ob.Device(chip, values=False) as device:
            x, y = (ob.create_tensor([2048, 2048], "float16") for _ in range(2))
            for _ in range(2):
                ob.ops.softmax(ob.ops.add(ob.ops.matmul(x, x), y))
                ob.synchronize()
            for _ in range(100):
                ob.ops.relu(ob.create_tensor([16], "float16"))
                ob.host_work("prepare", 30)
        variants[name] = VariantResult(name, device.now_us, device.trace, device.memory.peak_bytes)
    paths = ["net", "net.block", "net.block.mlp", "net.block.mlp.up", "net.head"]
    variants[NAMES[0]].modules = [ModuleCost(path, "Layer", path.count(".")) for path in paths]
    return RunResult("layers", device.chip, variants)


@pytest.fixture(scope="module")
def page(result, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    write_page(path, result, explanations(result))
    return path


@pytest.fixture
def shown(browser, page, width):
    """Loading the page is the slow part, so the tests share it, and each starts zoomed out."""
    if not browser.evaluate("location.href").startswith(page.as_uri()):
        browser.open(page)
    browser.resize(width)
    browser.evaluate(f"document.querySelector('{TIMELINE}').emit('plotly_doubleclick')")
    browser.wait_for(
        "[...document.querySelectorAll('.js-plotly-plot')].every("
        "chart => !chart.clientWidth || chart.layout.width === chart.clientWidth)"
    )
    return browser


def view(browser, chart=TIMELINE):
    span = f"document.querySelector('{chart}').layout.xaxis.range.map(at => at * TIME_SCALE)"
    return browser.evaluate(span)


def chosen(browser):
    return browser.evaluate(f"document.querySelector('{MENU}').selectedOptions[0].text")


def drag(browser, start, end, chart=TIMELINE):
    box = browser.reveal(f"{chart} .nsewdrag")
    middle = box["y"] + box["height"] / 2
    first, last = ((box["x"] + box["width"] * share, middle) for share in (start, end))
    browser.mouse(first, "down", (first[0] + 25, middle), last, "up")


def row_of(browser, name):
    """The box of a row of the timeline."""
    browser.reveal(TIMELINE)
    names = [text.strip() for text in browser.texts(f"{TIMELINE} .ytick text")]
    return browser.boxes(f"{TIMELINE} .shapelayer path")[names.index(name)]


def inked_share(browser, name):
    row = row_of(browser, name)
    bars = browser.boxes(f"{TIMELINE} .point path")
    inside = [bar for bar in bars if row["top"] < bar["y"] + bar["height"] / 2 < row["bottom"]]
    return sum(bar["width"] * bar["height"] for bar in inside) / (row["width"] * row["height"])


def means(browser):
    script = f"document.querySelector('{UTILIZATION}').layout.annotations.map(note => note.text)"
    pairs = (text.removesuffix("</b>").split("<br><b>") for text in browser.evaluate(script))
    return {name: float(text[:-1]) / 100 for name, text in pairs if name != "memory"}


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return across > 1 and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 1


@pytest.mark.parametrize("policy", ["", POLICY], ids=["made", "stopped by the page"])
def test_an_outside_request_is_noticed(browser, tmp_path, policy):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/style.css"
        (tmp_path / "page.html").write_text(f'{policy}<link rel="stylesheet" href="{url}">')
        browser.open(tmp_path / "page.html")
    assert any("127.0.0.1" in fault for fault in browser.faults)
    browser.faults.clear()


@widths
def test_after_resizing_nothing_is_covered_or_out_of_sight(shown, width):
    drawn = shown.boxes(".svg-container > svg:first-child") + shown.boxes("table, p, h2, h3")
    assert not any(overlap(a, b) for a, b in combinations(drawn, 2))
    assert max(box["right"] for box in drawn + shown.boxes("td")) <= width
    assert shown.evaluate("document.documentElement.scrollWidth") <= width


@widths
def test_the_menu_follows_drags_and_zooms_out(shown, result):
    whole = view(shown)
    assert whole == pytest.approx([0, result.variants[NAMES[0]].time_us])
    drag(shown, 0.25, 0.75)
    assert view(shown) == pytest.approx([whole[1] / 4, 3 * whole[1] / 4], rel=0.03)
    assert view(shown, UTILIZATION) == view(shown) and " to " in chosen(shown)
    shown.press(MENU, "Home")
    assert (view(shown), chosen(shown)) == (whole, "everything")
    shown.press(MENU, "Down")
    assert chosen(shown).startswith("the pipes of") and view(shown) != whole
    drag(shown, 0.1, 0.6, UTILIZATION)
    assert " to " in chosen(shown)
    shown.click("article .zoom button")
    assert (view(shown), chosen(shown)) == (whole, "everything")


@widths
def test_ink_and_utilisation_are_true_at_every_zoom(shown, result):
    variant, groups = result.variants[NAMES[0]], explanations(result)[NAMES[0]].kernels
    used = variant.utilization
    expected = {"cube": used["cube"], "vector": used["vector"], "DDR": used["ddr"]}
    assert {name: means(shown)[name] for name in expected} == pytest.approx(expected, abs=0.001)
    vector_us = sum(span.duration_us for span in variant.trace.kernels if span.engine == "vector")
    assert vector_us / variant.time_us < 0.12
    assert inked_share(shown, "vector kernels") == pytest.approx(
        vector_us / variant.time_us, abs=0.015
    )
    for group in groups:
        shown.press(MENU, "Down")
        timing = group.timing
        if group.name == "matmul":
            running = 1 - timing.launch_us / timing.duration_us
            busy = busy_ratio(timing, Pipe.CUBE) * running
            assert inked_share(shown, "cube") == pytest.approx(busy, abs=0.05)
        else:
            assert means(shown)["cube"] == 0
            assert means(shown)["vector"] > 0.01 or group.name == "relu"


@widths
def test_hovering_names_the_kernel(shown, result):
    while "matmul" not in chosen(shown):
        shown.press(MENU, "Down")
    row = row_of(shown, "cube kernels")
    middle = row["x"] + row["width"] / 2, row["y"] + row["height"] / 2
    shown.mouse((middle[0] - 9, middle[1]), middle)
    text = shown.wait_for(f"document.querySelector('{TIMELINE} .hovertext')?.textContent")
    assert "matmul" in text and "2048×2048 float16" in text
    assert {"cube", "MTE2", "MTE1"} <= set(shown.texts("article .legend:has(+ .timeline) span"))


@widths
def test_the_roofline_has_ticks_and_labels_that_hide_nothing(shown):
    points, labels = (shown.boxes(f".roofline {part}") for part in (".point", ".annotation-text"))
    assert len(labels) == len(points) >= 3
    assert not any(overlap(a, b) for a, b in combinations(labels, 2))
    assert not any(overlap(label, point) for label in labels for point in points)
    assert min(len(shown.boxes(f".roofline .{axis}tick text")) for axis in "xy") >= 3


@pytest.mark.parametrize("width", [1366])
def test_variants_stay_apart_and_the_tree_folds(shown, result):
    assert shown.texts(".compared .annotation-text") == NAMES
    assert len(shown.boxes(".tree tbody tr")) == 4
    shown.click(".tree tr:nth-child(3) button")
    assert len(shown.boxes(".tree tbody tr")) == 5
    shown.click("nav a:nth-child(2)")
    other = "article:not([hidden]) .timeline"
    shown.wait_for(f"document.querySelector('{other}') !== document.querySelector('{TIMELINE}')")
    assert view(shown, other)[1] == pytest.approx(result.variants[NAMES[1]].time_us)
    shown.click("nav a")


def test_pages_with_no_trace_and_with_an_empty_one(browser, tmp_path):
    series = [Series(f"<i>{n}</i>", [1.0, 10.0 * n], [2.0, 2000.0]) for n in range(1, 10)]
    charts = [
        Chart("points", "points", "x (us)", "y (us)", series, logarithmic=True, diagonal=True),
        Chart("lines", "lines", "x", "y (us)", series[:2]),
        Chart("bars", "bars", "", "y (us)", [Series("cube", ["one", "two"], [1.0, 2.0])]),
    ]
    rows = Rows(["name"], [[f"row {n}"] for n in range(30)] + [["total"]])
    write_overview(tmp_path / "a.html", Overview("name", "chip", "", {"Rows": rows}, (), charts))
    browser.open(tmp_path / "a.html")
    assert len(browser.boxes(".chart .point")) == 18 + 4 + 2
    assert {"<i>1</i>", "3 others"} <= set(browser.texts(".legend span"))
    assert len(browser.boxes("tbody tr")) == 13
    browser.click(".scroll + button")
    assert len(browser.boxes("tbody tr")) == 31
    idle = RunResult("idle", ob.load_chip("ascend910b2"), {"a": result_of("a", [ob.Device()])})
    write_page(tmp_path / "b.html", idle, explanations(idle))
    browser.open(tmp_path / "b.html")
    assert "nothing ran" in browser.texts(".verdict")[0]
