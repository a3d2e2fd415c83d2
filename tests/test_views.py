"""The HTML views."""

import shutil
import weakref
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from oracle import jit, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracecomp
from tracecomp.extend import Fused, FusionExecutor, OperatorExecutor, Transform

HOSTILE = "<img src=x onerror='alert(1)'>\"$a$</div></svg>"


class Page(HTMLParser):
    def __init__(self, view):
        super().__init__()
        self.tags, self.attributes, self.classes, self.text, self.open = [], set(), [], "", []
        self.feed(view._repr_html_())
        assert not self.open

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.open.append(tag)
        self.attributes.update(name for name, _ in attrs)
        self.classes.append((tag, dict(attrs).get("class")))

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data if self.open[-1:] != ["style"] else ""


def mlp(layers):
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(16, 16), nn.GELU())))


@pytest.fixture(scope="module")
def model():
    compiled = jit(mlp(3), executors=["cpu"])
    compiled(torch.randn(64, 16)).sum().backward()
    return compiled


def test_users_text_stays_text_in_every_view():
    class Quoting(FusionExecutor):
        def declines(self, bsym):
            return HOSTILE if bsym.sym.name == "cos" else None

        def compile(self, region):
            return Fused(region.as_trace().python_callable(), HOSTILE)

    mine = OperatorExecutor(HOSTILE)
    op = mine.register_operator(HOSTILE, fn=lambda x, text: x.sin(), like=lambda x, text: x.sin())
    rename = type(HOSTILE, (Transform,), {"transform_trace": lambda self, trace: trace.replace()})

    def f(values):
        return op(values["<b>"].cos(), HOSTILE).exp()  # </span><i>

    f.__qualname__ = HOSTILE
    compiled, values = jit(f, executors=[mine, Quoting(HOSTILE)], transforms=[rename()]), {"<b>": leaf(4)}
    views = [tracecomp.check(compiled, values), tracecomp.profile(compiled, values)]
    traces = tracecomp.last_traces(compiled)
    views += [tracecomp.overview(compiled), tracecomp.diff(traces[0], traces[-1]), *traces]
    for view in views:
        page = Page(view)
        assert not {"img", "script", "i"} & set(page.tags) and not {"src", "onerror"} & page.attributes
        assert "onerror" in page.text and "$" not in view._repr_html_()
    assert "# </span><i>" in Page(traces[0]).text


def test_a_trace_shows_types_source_lines_subsymbols_and_generated_code(model):
    first, *_, last = tracecomp.last_traces(model)
    assert all(part in Page(first).text for part in ("F.gelu(", "f32[64, 16]", "prims.erf(", "self.0.weight"))
    kernel = next(bsym.sym for bsym in last.bound_symbols if bsym.sym.is_fusion)
    assert kernel.source in Page(last).text


def test_a_long_trace_folds_and_is_highlighted_only_so_far():
    def chain(x):
        for _ in range(150):
            x = x.sin() * 2
        return x

    compiled = jit(chain)
    compiled(torch.ones(2))
    trace = tracecomp.last_traces(compiled)[0]
    long = trace.replace(bound_symbols=trace.bound_symbols * 10)
    html = long._repr_html_()
    assert html.count('"tc-stretch"') == 25 and html.count('"tc-stretch" open') == 1
    assert 1500 > html.count("prims.sin") == 1500 - html.count('prims.<span class="tc-call">sin</span>') > 0


def test_diff_marks_what_a_pass_changed():
    compiled = jit(lambda x: (x.cos(), x.sin())[1])
    compiled(torch.ones(2))
    recorded, cleaned = tracecomp.last_traces(compiled)[:2]
    changes = [line for line in str(tracecomp.diff(recorded, cleaned)).splitlines() if line[0] in "+-"]
    assert len(changes) == 1 and changes[0].startswith("- ") and "cos" in changes[0]


def test_diff_folds_by_module_and_shows_repeated_layers_once():
    class Layer(nn.Module):
        def forward(self, x):
            return (x.cos(), x.sin().exp().tanh().neg())[1]

    compiled = jit(nn.Sequential(Layer(), Layer(), Layer()))
    compiled(torch.ones(2))
    change = tracecomp.diff(*tracecomp.last_traces(compiled)[:2])
    page = Page(change)
    assert "[0-2]" in page.text and "1 line removed" in page.text and "3 lines removed" in page.text
    assert page.classes.count(("div", "tc-line tc-removed")) == 1 and str(change).count("cos") == 3


def test_the_picture_marks_fused_regions_and_saved_tensors(model):
    classes = Page(tracecomp.dataflow(model)).classes
    traces = tracecomp.last_traces(model)[-1], tracecomp.last_backward_traces(model)[-1]
    kernels = sum(bsym.sym.is_fusion for trace in traces for bsym in trace.bound_symbols)
    assert classes.count(("rect", "tc-fused")) == kernels
    assert classes.count(("rect", "tc-kept")) >= 2 * 3  # Each GELU's input, where it is made and read.


def test_the_memory_plot_agrees_with_what_is_really_saved(model):
    x, held = torch.randn(64, 16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(weakref.ref(t)) or t, lambda t: t):
        y = model(x)
    given = {id(tensor) for tensor in (x, *model.parameters())}
    points = tracecomp.memory_plot(model).points
    saved = sum(ref().nbytes for ref in held if id(ref()) not in given)
    assert max(point.saved for point in points) == saved > 0
    assert points[-1].live >= y.nbytes + sum(parameter.nbytes for parameter in model.parameters())
    assert points[-1].saved == 0


def test_the_memory_plot_shows_what_checkpoints_spare():
    blocks, x = [mlp(3) for _ in range(6)], leaf(256, 16)

    def run(x, wrap):
        for part in blocks:
            x = checkpoint(part, x, use_reentrant=False) if wrap else part(x)
        return F.relu(x).sum()

    peaks, compiled = [], jit(run)
    for wrap in (False, True):
        compiled(x, wrap)
        peaks.append(tracecomp.memory_plot(compiled).peak)
    assert peaks[1] < 0.7 * peaks[0]


def test_a_function_that_computes_nothing_has_views():
    compiled = jit(lambda x: x.t())
    compiled(leaf(2, 3))
    assert "allocates nothing" in Page(tracecomp.overview(compiled)).text
    assert not tracecomp.profile(compiled, leaf(2, 3)).rows


_QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
# The lowest contrast ratio of any highlighted text against the page.
_CONTRAST = """() => {
    const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    const dark = matchMedia("(prefers-color-scheme: dark)").matches;
    const luminance = colour => {
        for (const fill of [dark ? "#121212" : "#fff", colour]) {
            canvas.fillStyle = fill;
            canvas.fillRect(0, 0, 1, 1);
        }
        const pixel = [...canvas.getImageData(0, 0, 1, 1).data];
        const [r, g, b] = pixel.map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const spans = [...document.querySelectorAll(".tc-fusion[open] span")];
    const ratios = spans.map(span => luminance(getComputedStyle(span).color) / luminance("transparent"));
    return Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)));
}"""


def test_the_saved_page_unfolds_a_fusion_in_a_browser(model, tmp_path):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    address = tracecomp.overview(model).save(tmp_path / "model.html").as_uri()
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=_QUIET).new_page(offline=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        page.locator(".tc-section > summary", has_text="Forward").click()
        fusion = page.locator(".tc-pass[open] .tc-fusion").first
        source, step = fusion.locator(".tc-source"), fusion.get_by_text("prims.erf")
        assert fusion.is_visible() and not step.is_visible()
        fusion.locator("> summary").click()
        assert step.is_visible() and not source.is_visible()
        fusion.get_by_text("generated source").click()
        assert source.is_visible() and "for (" in source.inner_text()
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            assert 4.5 <= page.evaluate(_CONTRAST) <= 21
        assert requests == [address]
