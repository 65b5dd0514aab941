"""The import rule and the libraries' common shape, as docs/layout.md gives them."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib
from collections import Counter
from functools import cache
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

import pytest

import kernelproof

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "kernelproof"
LIBRARIES = ["bpe", "kmeans", "tbe", "lce"]
# From the bottom up. A part imports itself and lower layers, and nothing else of its own layer.
LAYERS = [["_utils"], ["gpu"], ["readers"], [*LIBRARIES, "lab"], ["studies"], ["commands"], ["cli"], ["__main__"]]
LAYER_OF = {part: height for height, parts in enumerate(LAYERS) for part in parts}
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


class Import(NamedTuple):
    target: str
    line: int
    on_load: bool  # not inside a function, and not only for the type checker


def imports_under(node, package, on_load=True):
    if isinstance(node, ast.Import):
        yield from (Import(alias.name, node.lineno, on_load) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            name = kernelproof._LIBRARY_OF.get(alias.name, alias.name) if base == "kernelproof" else alias.name
            yield Import(f"{base}.{name}" if f"{base}.{name}" in FILES else base, node.lineno, on_load)
    for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    deferred = node.body if for_types or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from imports_under(child, package, on_load and child not in deferred)


@cache
def imports_of(module):
    path = FILES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    return list(imports_under(ast.parse(path.read_bytes()), package))


def part_of(module):
    """None for the package itself, and for other packages."""
    package, *inside = module.split(".")
    return inside[0] if package == "kernelproof" and inside else None


def offences(parts, is_wrong):
    return [
        f"{FILES[module].relative_to(ROOT)}:{found.line} imports {found.target}"
        for module in FILES
        if part_of(module) in parts
        for found in imports_of(module)
        if is_wrong(part_of(module), found)
    ]


def test_every_part_has_a_layer():
    assert set(map(part_of, FILES)) - {None} == set(LAYER_OF)


def test_imports_run_one_way():
    def is_wrong(part, found):
        other = part_of(found.target)
        return other not in (None, part) and LAYER_OF[other] >= LAYER_OF[part]

    assert offences(LAYER_OF, is_wrong) == []


def test_the_libraries_import_only_what_the_base_package_installs():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    installed = {re.match(r"\w+", requirement)[0] for requirement in required}
    installed |= {*sys.stdlib_module_names, "kernelproof", "sklearn", "tiktoken_ext", "triton"}  # which those bring

    def is_wrong(_, found):
        package = found.target.partition(".")[0]
        # CuPy and cuda.bindings are needed only with a GPU, and the other two only for a tokenizer.model.
        return package not in installed and (
            found.on_load or package not in ("cupy", "cuda", "google", "sentencepiece")
        )

    # These modules load only when `accelerate` is called, and its argument comes from transformers.
    allowed = r".*accelerated/(?!__init__)\w+\.py:\d+ imports (transformers|tokenizers|packaging)\b"
    found = offences([*LIBRARIES, "readers", "gpu", "_utils"], is_wrong)
    assert [offence for offence in found if not re.match(allowed, offence)] == []


def test_no_modules_import_each_other_as_they_load():
    def loaded_by(module):
        for found in imports_of(module):
            if found.on_load and found.target in FILES:
                yield found.target
                parents = (found.target[: dot.start()] for dot in re.finditer(r"\.", found.target))
                yield from (parent for parent in parents if not f"{module}.".startswith(f"{parent}."))

    order = graphlib.TopologicalSorter({module: set(loaded_by(module)) for module in FILES}).static_order()
    assert set(order) == set(FILES)  # a cycle raises, and names its modules


def private_names_of_torch(source):
    """Each line that imports or reads a name under `torch` which has a leading underscore, with that name."""
    tree, roots = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            roots |= {alias.asname or alias.name: (node.lineno, prefix + alias.name) for alias in node.names}
    used = list(roots.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            dotted = ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr":
            dotted = ".".join(ast.unparse(argument).strip("'") for argument in node.args[:2])
        else:
            continue
        root, _, rest = dotted.partition(".")
        used.append((node.lineno, f"{roots[root][1]}.{rest}" if root in roots else dotted))
    return sorted({(line, name) for line, name in used if re.fullmatch(r"torch(\.\w+)*\._(?!_)\w+(\.\w+)*", name)})


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch.cuda._sleep(1)",
        "import torch; getattr(torch.cuda, '_sleep')",
        "import torch.distributed as dist; dist._functional_collectives",
        "from torch.autograd import forward_ad; forward_ad._current_level",
        "from torch._dynamo import config",
        "from torch.optim.optimizer import _global_optimizer_pre_hooks",
    ],
)
def test_a_private_name_of_torch_is_found_however_it_is_reached(source):
    assert private_names_of_torch(source)


def test_only_one_module_uses_private_names_of_torch():
    found = {module: names for module, path in FILES.items() if (names := private_names_of_torch(path.read_bytes()))}
    assert found.pop("kernelproof._utils.torch_internals")
    assert found == {}


def test_no_folder_has_more_than_14_modules():
    counts = Counter(str(path.parent.relative_to(PACKAGE)) for path in FILES.values() if path.stem != "__init__")
    assert {folder: count for folder, count in counts.items() if count > 14} == {}


def test_the_public_names_load_nothing_of_the_lab():
    script = (
        "import sys, kernelproof\n"
        "assert 'torch' not in sys.modules, 'the bare package must not load torch'\n"
        "sys.modules.update(triton=None, cupy=None, pandas=None)\n"  # as on a machine that has none of them
        "from kernelproof import *\n"
        "print(*(name for name, module in sys.modules.items() if module))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = done.stdout.split()
    assert set(map(part_of, loaded)) == {None, "_utils", "gpu", *LIBRARIES}
    of_the_lab = "IPython|ipykernel|jupyter|nbformat|papermill|pandas|matplotlib|seaborn|transformers|faiss"
    assert [module for module in loaded if re.match(of_the_lab, module)] == []


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_has_the_common_shape(library):
    assert (PACKAGE / library / "reference.py").is_file() and (PACKAGE / library / "kernels").is_dir()
    public = {name for name, home in kernelproof._LIBRARY_OF.items() if home == library}
    module = import_module(f"kernelproof.{library}")
    assert public and public <= set(module.__all__) <= set(dir(module))
    sources = [path for path in (PACKAGE / library).rglob("*.*") if path.suffix in (".py", ".cu", ".cuh")]
    with_kernels = [path for path in sources if re.search(rb"@triton\.jit|__global__", path.read_bytes())]
    assert {path.relative_to(PACKAGE / library).parts[0] for path in with_kernels} == {"kernels"}
