"""`pip install ARGUMENTS`, done by uv in a fraction of the time. Usage: install_with_uv.py FOLDER ARGUMENTS

uv is fetched into FOLDER. It ignores pip's configuration, so that is translated. If some of it cannot be, or if uv
fails, the exit status is not 0 and run_all.sh turns to pip.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
SECTIONS = "global", "install", ":env:"  # each overrides those before it

# Variables, not options, since an address may hold a password.
VARIABLES = {
    "cert": "SSL_CERT_FILE",
    "default-timeout": "UV_HTTP_TIMEOUT",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "index-url": "UV_INDEX_URL",
    "retries": "UV_HTTP_RETRIES",
    "timeout": "UV_HTTP_TIMEOUT",
}
WITHOUT_EFFECT = {
    "config-file",
    "disable-pip-version-check",
    "no-input",
    "progress-bar",
    "require-virtualenv",
    "root-user-action",
}


def pip_settings():
    listed = subprocess.run([*PIP, "config", "list"], stdout=subprocess.PIPE, text=True, check=True).stdout
    pairs = [line.split("=", 1) for line in listed.splitlines()]
    return {
        key.removeprefix(f"{section}."): ast.literal_eval(value)
        for section in SECTIONS
        for key, value in pairs
        if key.startswith(f"{section}.") and ast.literal_eval(value)
    }


def translate(settings):
    """uv's options and variables."""
    options = ["--no-config", "--index-strategy=unsafe-best-match"]  # pip too takes the best match of all indexes
    variables = {"UV_COMPILE_BYTECODE": "1"}
    for name, value in settings.items():
        if name in VARIABLES:
            separator = {"extra-index-url": " ", "find-links": ","}.get(name)
            variables[VARIABLES[name]] = separator.join(value.split()) if separator else value
        elif name == "constraint":
            options += [f"--constraint={file}" for file in value.split()]
        elif name == "compile":
            variables["UV_COMPILE_BYTECODE"] = value
        elif name == "no-cache-dir":
            options.append("--no-cache")
        elif name not in WITHOUT_EFFECT:
            sys.exit(f"run_all.sh: installing with pip, since uv would not follow its setting {name}.")
    return options, variables


def main(folder, *arguments):
    options, variables = translate(pip_settings())
    uv = Path(folder, "bin", "uv")
    fetch = [*PIP, "install", "--quiet", "--only-binary=:all:", "--target", folder, "uv"]
    fetch += ["--constraint", Path(__file__).with_name("common.txt")]
    install = [uv, "pip", "install", "--python", sys.executable, *options, *arguments]
    # Only pip's configuration chooses the packages, so that either installer brings the same.
    inherited = {name: value for name, value in os.environ.items() if name == "UV_CACHE_DIR" or name[:3] != "UV_"}
    for command in [install] if uv.exists() else [fetch, install]:
        if subprocess.run(command, env=inherited | variables, check=False).returncode:
            sys.exit("run_all.sh: uv did not succeed; trying pip.")


if __name__ == "__main__":
    main(*sys.argv[1:])
