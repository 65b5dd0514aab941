"""The README and docs/ are true: their examples run, their commands parse, their links lead somewhere, and their
figures are the recorded run's."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import update_docs

from kernelproof import cli
from kernelproof.lab.claims.register import load_register
from kernelproof.lab.project import Project
from kernelproof.lab.runner import notebooks, plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUALS = ["tokenizer", "accelerate", "corpus", "kmeans", "kmeans-at-scale", "embeddings", "linear-compression"]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def code_in(page, language):
    return [code for kind, code in FENCE.findall(text_of(page)) if kind == language]


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in MANUALS)])
def test_examples_run(page):
    examples = code_in(page, "python")
    assert examples
    for example in examples:
        exec(example, {})


@pytest.mark.parametrize("page", ["README.md", "docs/running.md", "docs/install.md"])
def test_commands_parse_and_name_real_parameters(page):
    lines = [line for code in code_in(page, "sh") for line in code.replace("\\\n", " ").splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith(("./run_all.sh", "kernelproof"))]
    assert commands
    usage = subprocess.check_output([ROOT / "run_all.sh", "--help"], text=True)
    for program, *arguments in commands:
        if program == "./run_all.sh":
            if not arguments or arguments[0].startswith("-"):
                arguments = ["run", *arguments]
            else:
                assert f"./run_all.sh {arguments[0]} " in usage
        if arguments[0] in ("test", "docs", "setup"):  # the script's own
            continue
        options = cli._parser().parse_args(arguments)
        if arguments[0] == "run" and options.given:
            chosen = [p for p in Project(ROOT).notebooks() if any(part in p.stem for part in options.only or [""])]
            plan.distribute(options.given, list(map(notebooks.load, chosen)))


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", text_of(page)))
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose) + re.findall(r"^\[\w+\]: (\S+)", prose, re.M):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of("README.md")] == []


def test_the_readme_has_no_measurement_outside_its_generated_blocks():
    prose = FENCE.sub("", update_docs.BLOCK.sub("", text_of("README.md")))
    assert re.findall(r"\d ?(?:×|[µm]?s\b|[GM]B|tokens|times)", prose) == []


def test_every_claim_and_comparison_is_on_a_page():
    register = load_register(Project(ROOT).claims)
    tables = "".join(map(text_of, PAGES[1:])).replace("\\", "")
    names = [claim.statement for claim in register.claims.values()] + [c.work for c in register.comparisons.values()]
    assert [name for name in names if f"| {name} |" not in tables] == []


def test_no_generated_block_is_stale():
    assert [page.name for page in update_docs.stale_pages(ROOT)] == [], "run ./run_all.sh docs"


@pytest.fixture
def copy(tmp_path):
    """The README, and all that it is generated from."""
    for part in ROOT.glob("data/results/reference-*"):
        shutil.copytree(part, tmp_path / part.relative_to(ROOT))
    for part in ("README.md", "data/claims.toml"):
        shutil.copy(ROOT / part, tmp_path / part)
    return tmp_path


def test_a_changed_result_is_caught_and_then_written(copy, capsys):
    label = Project(copy).newest_record("11_bpe_latency")
    readme, manifest = copy / "README.md", copy / f"data/results/{label}/11_bpe_latency/manifest.json"
    before, results = text_of(readme), json.loads(text_of(manifest))
    results["findings"]["gputok.speedup_tiktoken"]["design"] = {"value": 0.5, "low": 0.4, "high": 0.6}
    manifest.write_text(json.dumps(results))

    assert update_docs.main(copy, ["--check"]) == 1
    assert (capsys.readouterr().out, text_of(readme)) == ("Stale: README.md\n", before)

    assert update_docs.main(copy, []) == 0
    assert "| 1.7× | 0.5× [0.4×, 0.6×] | fails |" in text_of(readme)
    assert update_docs.BLOCK.sub("", text_of(readme)) == update_docs.BLOCK.sub("", before)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(f"{update_docs.END}\n", "", "needs an `<!-- end"), ("readme.picture", "readme.pitcure", "block readme.pitcure")],
)
def test_a_broken_block_changes_nothing(tmp_path, capsys, old, new, message):
    broken = text_of("README.md").replace(old, new, 1)
    (tmp_path / "README.md").write_text(broken, encoding="utf-8")
    assert update_docs.main(tmp_path, []) == 2
    assert message in capsys.readouterr().err
    assert text_of(tmp_path / "README.md") == broken
