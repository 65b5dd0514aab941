"""uv is told what pip was told, or is not used."""

import os
import runpy
from pathlib import Path

import pytest

INSTALLER = runpy.run_path(str(Path(__file__).parents[1] / "constraints" / "install_with_uv.py"))


def test_pips_settings_reach_uv_in_pips_order(tmp_path, monkeypatch):
    pytest.importorskip("pip")
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    file = tmp_path / "pip.conf"
    file.write_text(
        "[global]\nindex-url = file:///global\ntimeout = 5\nfind-links =\n  /a\n  /b\nconstraint = /pins.txt\n"
        "[install]\nindex-url = file:///install\ntimeout = 6\n[download]\nindex-url = file:///download\n"
    )
    for name, value in {"CONFIG_FILE": str(file), "TIMEOUT": "7", "COMPILE": "0"}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    settings = INSTALLER["pip_settings"]()
    ours = {name: settings[name] for name in ("index-url", "timeout", "find-links", "constraint", "compile")}
    options, variables = INSTALLER["translate"](ours)  # the machine may have settings of its own
    assert "--constraint=/pins.txt" in options
    assert variables == {
        "UV_INDEX_URL": "file:///install",
        "UV_HTTP_TIMEOUT": "7",
        "UV_FIND_LINKS": "/a,/b",
        "UV_COMPILE_BYTECODE": "0",
    }


@pytest.mark.parametrize("name", ["no-index", "proxy", "require-hashes"])
def test_any_other_setting_leaves_the_install_to_pip(name):
    with pytest.raises(SystemExit, match=f"installing with pip.*{name}"):
        INSTALLER["translate"]({name: "1"})
