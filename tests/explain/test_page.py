import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from support.explain_programs import MIXED

import hlow
from hlow.cli import main, peaks
from hlow.compiler.pipeline import backend_for
from hlow.explain.page import debug_info, traced
from hlow.explain.places import source_lines
from hlow.toolchain import native

pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("dot")), reason="needs Chromium and Graphviz"
)

MARKUP = "</script><img src=x onerror=alert(1)><!--{{script}}&amp;"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    source = folder / "<b>model&.py"
    source.write_text(f"def f(v):\n    return exp(v)  # {MARKUP}\n")
    (folder / "p.hlo").write_text(
        MIXED.replace("model.py", str(source)).replace("f/exp", MARKUP.replace("/", ""))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peaks, "bytes_per_second", lambda *_: 1e10)  # That takes 256 MiB, and a while.
        assert main(["explain", str(folder / "p.hlo"), "--html", str(folder / "page.html")]) == 0
    return folder


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET))
        browser.close()


@pytest.fixture
def page(browser, folder):
    page, trouble = browser.new_page(viewport={"width": 1440, "height": 900}, offline=True), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda x: trouble.append(str(x)))
    page.on("request", lambda x: x.is_navigation_request() or trouble.append(x.url))
    page.goto((folder / "page.html").as_uri())
    yield page
    assert not trouble and page.locator("img").count() == 0
    page.close()


def lit(page, column):
    return "\n".join(page.locator(f".{column} .lit, .{column} .chosen").all_text_contents())


def test_a_line_lights_up_what_it_became_and_what_it_came_from(page):
    page.locator(".source .line", has_text="return exp").click()
    assert MARKUP in lit(page, "source") and "# <b>model&.py" in page.inner_text(".source")
    assert lit(page, "hlo").strip() == "%grown = f32[8,16] exponential(%back)"
    assert "exponential(" in lit(page, "fused") and "add(" not in lit(page, "fused")
    assert len(lit(page, "thunks").splitlines()) == 1
    assert "fma" in lit(page, "kernels") or "muladd" in lit(page, "kernels")
    assert "x float>" in lit(page, "llvm")
    page.locator(".asm .lit").nth(3).click()
    assert (
        "return exp" in lit(page, "source") and len(lit(page, "kernels").splitlines()) == 2
    )  # and its function


def test_search_and_the_keyboard(page):
    page.keyboard.type("/SORT(")
    page.keyboard.press("Enter")
    assert page.inner_text("#matches") == "1 of 2" and "np.sort(shifted, axis=1)" in page.inner_text(
        "#detail"
    )
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowUp")
    assert "%shifted" in page.inner_text(".hlo .chosen")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    assert "%shifted" in page.inner_text(".fused .chosen")
    page.keyboard.press("Escape")
    assert page.locator(".lit").count() == 0
    page.keyboard.press("4")
    assert page.inner_text("#pass").startswith("inline +") and "call(" in page.inner_text("#passes .lines")
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#pass").startswith("collectives changed nothing")


def test_the_pictures_share_the_choice(page):
    page.click("nav >> text=Graph")
    assert page.locator("#graph .cluster[data-vertex]").count() >= 4
    page.locator("#graph .node", has_text="exponential").click()
    page.click("nav >> text=Kernels")
    assert MARKUP.replace("/", "") in page.inner_text("#kernels tr.lit")
    page.click("nav >> text=Memory")
    assert page.locator("#memory rect[data-vertex]").count() >= 2
    page.click("nav >> text=Roofline")
    assert page.locator("#roofline circle.lit").count() == 1
    page.click("nav >> text=Code")
    assert "return exp" in lit(page, "source")
    assert page.locator(".line").count() < 200  # Only what is in sight is drawn.


def test_the_page_of_a_folder(page, cli):
    hlow.compile(MIXED, "reference", dump="d"), hlow.compile(MIXED, dump="d")
    Path("d/hlow_0001.mixed").rename("d/hlow_0001.<img src=x>")
    cli("explain d --html folder.html")
    page.goto(Path("folder.html").absolute().as_uri())
    page.locator(".pass-list button", has_text="simplify").first.click()
    assert "negate(" in "".join(page.locator(".removed").all_text_contents())
    page.click("nav >> text=Files")
    assert "hlow_0001.<img src=x>" in page.inner_text("#files")


def test_the_assembly_that_is_shown_is_what_runs():
    backend = backend_for("cpu")
    lines = [text for text, _ in debug_info.llvm_lines(traced(MIXED, backend).record.stages["llvm"])]
    plain, located = (
        [line for line, _ in debug_info.assembly_lines(native.to_assembly(text, backend.machine))]
        for text in ("\n".join(lines), debug_info.with_locations(lines))
    )
    assert [x for x in plain if re.match(r"\s+\w", x)] == [x for x in located if re.match(r"\s+\w", x)]


@pytest.mark.parametrize("target", ["cuda:sm_90", "aarch64", "reference"])
def test_a_page_for_another_target(page, cli, target):
    Path("p.hlo").write_text("x = f32[64] parameter(0)\nROOT y = f32[64] sqrt(x)")
    cli(f"explain p.hlo --target {target} --html other.html")
    page.goto(Path("other.html").absolute().as_uri())
    page.locator(".hlo .line", has_text="sqrt").click()
    assert "sqrt" in lit(page, "fused" if target == "reference" else "llvm")


def test_only_python_files_are_quoted():
    Path("notes.txt").write_text("private")
    Path("link.py").symlink_to("notes.txt")
    assert source_lines("notes.txt") == source_lines("link.py") == source_lines("absent.py") == []
