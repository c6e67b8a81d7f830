"""Runs the commands that a Markdown page shows."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from tests.hospitals import run_home_command, run_site_command

ROOT = Path(__file__).parents[1]
PROGRAMS = {"bundle-builder": run_home_command, "site-adapter": run_site_command}


def read_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def run_block(block, directory):
    """Run each line and return the output. The two commands run in-process, to avoid repeating their imports."""
    output = []
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for line in block.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program in PROGRAMS:
            with chdir(directory):
                result = PROGRAMS[program](*arguments)
            assert result.exit_code == 0, f"{line}\n{result.output}{result.exception!r}"
            output.append(result.stdout)
        else:
            subprocess.run(line, shell=True, check=True, cwd=directory, env=environment)
    return "".join(output)


def run_page(page, directory):
    """Run the blocks in order. A YAML block that starts with a file name in a comment is saved as that file."""
    output = ""
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8")):
        if language == "sh":
            output += run_block(block, directory)
        elif language == "yaml" and (match := re.match(r"# (\S+\.yaml)\n", block)):
            (directory / match[1]).write_text(block, encoding="utf-8")
    return output
