"""The commands that the manual gives need no sh, so they can be typed on Windows as they are."""

import re

from tests.manuals import ROOT, read_code_blocks

PROGRAMS = ("site-adapter ", "bundle-builder ", "python ")


def requires_posix_shell(line):
    outside_quotes = re.sub(r'"[^"]*"', "", line)
    return not line.startswith(PROGRAMS) or re.search(r"[\\$`]", line) or re.search(r"[|'#;~&]", outside_quotes)


def test_no_command_needs_sh():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/README.md")]
    lines = [
        (page, line) for page in pages for block in read_code_blocks(page, "sh") for line in block.splitlines() if line
    ]
    assert len(lines) > 50
    assert [(page, line) for page, line in lines if requires_posix_shell(line)] == []
