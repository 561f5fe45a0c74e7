"""The code in the README, the docs and the docstrings runs."""

import doctest
import importlib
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
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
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
