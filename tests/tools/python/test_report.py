"""The HTML reports, in a real browser."""

import time
from pathlib import Path

import numpy as np
import pytest
from browser import Browser

import lowbit

DEMO = Path(__file__).parents[3] / "tools/demo"
MODEL = DEMO / "fashion_cnn.onnx"


@pytest.fixture(scope="module")
def running():
    browser = Browser()
    yield browser
    browser.close()


@pytest.fixture
def browser(running):
    yield running
    assert running.problems() == []


def layers(*names: str) -> lowbit.Model:
    builder = lowbit.Builder(names[0])
    x = builder.input(names[0] + "in", "f32", [1, 2])
    for name in names:
        seen = builder.dequantize(builder.add("quantize", x, 0.1), 0.1)
        weights = builder.dequantize(builder.constant(np.eye(2), "i8"), 0.5)
        x = builder.add("add", builder.add("matmul", seen, weights, name=name), x)
    return builder.build({names[0] + "out": x})


def test_a_click_selects_a_layer_in_both_graphs_and_the_table(browser: Browser) -> None:
    lowering = lowbit.lower(MODEL, keep_float=["*classifier*"], verify=True)
    browser.open(lowering.to_html())
    assert browser.texts("figcaption") == ["Before", "After"]
    assert browser.texts(".axis") == ["layer, in the order of the graph", "elements that differ"]

    browser.click(".node[data-layer]", 1)
    layer, (details,) = lowering.layers[1], browser.texts(".details")
    assert details.startswith(layer.name)
    assert f"{layer.sums.low:.0f} to {layer.sums.high:.0f}" in details
    assert "passed" in details
    assert len(browser.texts(".node.selected")) == 2
    assert layer.name in browser.texts("tr.selected")[0]

    browser.click(".node[data-layer]", -1)
    assert lowering.layers[-1].reason in browser.texts(".details")[0]


def test_a_comparison_shows_the_error_of_a_layer(browser: Browser) -> None:
    comparison = lowbit.compare(DEMO / "fashion_cnn_float.onnx", MODEL)
    browser.open(comparison.to_html())
    browser.click("tr[data-layer]")
    worst = comparison.layers[0]
    assert f"Own dB: {worst.own_sqnr_db:.1f}" in browser.texts(".details")[0]
    assert browser.texts(".node.selected title")[0].startswith(worst.partner)
    browser.click("th")
    assert browser.texts("td:first-child") == ["1", "2", "3", "4"]


@pytest.mark.parametrize("name", ["<script>", '"><img src=x onerror=alert(1)>', "</title>&amp;"])
def test_names_stay_text_in_a_notebook(browser: Browser, name: str) -> None:
    model = layers(name)
    shown = [model, lowbit.lower(model, verify=True), lowbit.compare(model, model)]
    browser.open("<!DOCTYPE html>" + "".join(thing._repr_html_() for thing in shown))
    for index in (0, 1, -1):
        browser.click(".node[data-layer]", index)
    assert [text.split("\n")[0] for text in browser.texts(".details")] == [name] * 3
    assert len(browser.texts("script, img")) == 3


def test_a_graph_of_5000_nodes_stays_usable(browser: Browser) -> None:
    page = lowbit.lower(layers(*(f"layer{i}" for i in range(1250)))).to_html()
    start = time.monotonic()
    browser.open(page)
    browser.click("input")
    browser.send("Input.insertText", text="layer1234")
    browser.send("Input.dispatchKeyEvent", type="keyDown", key="Enter")
    assert browser.texts(".details")[0].startswith("layer1234\n")
    browser.click(".node.selected", -1)
    browser.click(".strip")
    assert (
        min(browser.evaluate("Array.from(document.querySelectorAll('.pane'), e => e.scrollTop)"))
        > 0
    )
    assert len(browser.texts("figure:first-child .node")) > 5000
    assert time.monotonic() - start < 30
