import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


MANUALS = ["tokenizer", "corpus", "kmeans", "kmeans-at-scale", "embeddings", "linear-compression"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in MANUALS)])
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
