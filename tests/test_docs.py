"""The code in the README, the docs and the docstrings runs, and their links and names are real."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import jax
import optax
import pytest
from extras import missing_extra

import jmp_rewrite as amp

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LONG = {"debug", "fit", "serving", "train"}  # These pages take seconds.


def docstring_examples():
    for found in pkgutil.walk_packages(amp.__path__, "jmp_rewrite."):
        if found.name.startswith("jmp_rewrite.examples"):
            continue
        try:
            module = importlib.import_module(found.name)
        except ImportError as error:
            if not missing_extra(error):
                raise
            skip = pytest.mark.skip(reason=f"needs {missing_extra(error)}")
            yield pytest.param(None, id=found.name, marks=skip)
        else:
            yield from (test for test in doctest.DocTestFinder().find(module) if test.examples)


@pytest.fixture(autouse=True)
def clean_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    amp.enable()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.extended] * (page.stem in LONG))
        for page in PAGES
        if "```python" in page.read_text("utf-8")
    ],
)
def test_page(page):
    text = page.read_text("utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or not closed"
    namespace, missing = {"__name__": "__main__"}, []
    for block in blocks:
        # Padded, so that a traceback gives the line in the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        try:
            exec(compile(source, str(page), "exec"), namespace)
        except ImportError as error:
            if not missing_extra(error):
                raise
            missing.append(missing_extra(error))
    if missing:
        pytest.skip(f"ran all but the blocks that need {', '.join(missing)}")


@pytest.mark.parametrize("example", list(docstring_examples()), ids=lambda test: test.name)
def test_docstring(example):
    example.globs.update({name: getattr(amp, name) for name in amp.__all__})
    example.globs.update(jax=jax, jnp=jax.numpy, optax=optax, amp=amp)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target.name


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links(PAGES[0])}


def test_the_code_names_only_pages_that_exist():
    for source in [*ROOT.glob("jmp_rewrite/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]:
        for path in re.findall(r"docs/[\w/-]+\.\w+", source.read_text("utf-8")):
            assert (ROOT / path).exists(), source


def test_the_architecture_names_only_files_that_exist():
    paths = re.findall(r"`(\w[\w/]*(?:/|\.py))`", prose(ROOT / "docs/architecture.md"))
    found = lambda path: (ROOT / path).exists() or any(ROOT.glob(f"jmp_rewrite/**/{path}"))
    assert paths and [path for path in paths if not found(path)] == []


@pytest.mark.parametrize("name", amp.__all__)
def test_the_api_page_has_each_public_name_with_its_signature(name):
    listed = re.search(rf"`{name}(\(.*?\))?`", prose(ROOT / "docs/api.md"))
    assert listed
    if listed[1]:
        written = inspect.signature(eval(f"lambda {listed[1][1:-1]}: None"))
        real = inspect.signature(getattr(amp, name)).parameters.values()
        assert list(written.parameters.values()) == [p.replace(annotation=p.empty) for p in real]
