"""Runs the Python samples of the README and the manual, page by page, and checks their links."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import torch_ethosu
from torch_ethosu.backends.delegate import backend
from torch_ethosu.passes.ir import to_text
from torch_ethosu.scripts.cli.arguments import parse

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """Each block's code, after as many empty lines as give it its line numbers in the page."""
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(rf"^```(?:{language})\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield "\n" * text.count("\n", 0, found.start(1)) + found[1]


def pages(language=None):
    chosen = [page for page in PAGES if language is None or any(blocks(page, language))]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def pte():
    """The model.pte that pages about running a program start from."""
    x = torch.randn(1, 3, 8, 8)
    return torch_ethosu.compile(torch.nn.Conv2d(3, 4, 3), x, calibration=x).pte


@pages("python")
def test_the_python_samples_run(page, pte, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.pte").write_bytes(pte)
    names, lacking = {"__name__": "__main__"}, False
    for code in blocks(page, "python"):
        if 'on="qemu"' in code and not all(
            map(shutil.which, ["qemu-system-arm", "arm-none-eabi-g++"])
        ):
            lacking = True
        else:
            exec(compile(code, page, "exec"), names)
    if lacking:
        pytest.skip("the other samples ran, but one needs QEMU and an Arm cross compiler")


@pages("sh|bash|console")
def test_the_command_lines_parse(page):
    for code in blocks(page, "sh|bash|console"):
        for line in code.replace("\\\n", " ").splitlines():
            if found := re.match(r"(?:\$ )?(?:\S*/)?torch-ethosu (?!.*--help)(.*)", line):
                assert parse(shlex.split(found[1], comments=True)).command, line


@pages()
def test_the_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{page.name} links to {path}#{anchor}"


def test_the_architecture_page_shows_the_real_ir(monkeypatch):
    page, graphs, compile_graph = ROOT / "docs" / "architecture.md", [], backend.compile_graph

    def recording(graph, *arguments, **options):
        compiled = compile_graph(graph, *arguments, **options)
        graphs.extend([graph, compiled.graph])
        return compiled

    monkeypatch.setattr(backend, "compile_graph", recording)
    exec(next(blocks(page, "python")), {})
    shown = [block.strip() for block in blocks(page, "text") if block.strip().startswith("%0")]
    # The page leaves out the nodes' names, and the numbers that depend on the weights.
    texts = (re.sub(r"  # .*", "", to_text(graph)) for graph in graphs[-2:])
    assert shown == [re.sub(r"(data|multiplier|shift)=\[.*?\]", r"\1=[...]", x) for x in texts]
