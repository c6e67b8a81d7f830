"""Parses a file of HL7 v2 messages as a receiver would, and validates them with hl7apy."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message

SEPARATORS = {"F": "|", "S": "^", "T": "&", "R": "~", "E": "\\"}


def split_messages(content):
    return [text for text in re.split(r"(?<=\r)(?=MSH\|)", content.decode()) if text]


def validate_message(text):
    """Raise on any error or warning. A value that is not in its HL7 table is only a warning."""
    message = parse_message(text, validation_level=VALIDATION_LEVEL.STRICT, find_groups=True)
    with TemporaryDirectory() as directory:
        assert message.validate(report_file=Path(directory, "report"))
        assert Path(directory, "report").read_text() == ""
    assert message.name == "ORU_R01" and message.version == "2.5.1"
    assert len(message.to_er7().strip("\r").split("\r")) == text.count("\r"), "hl7apy left a segment out"
    return message


def get_field(text, name, number, component=1):
    """Return an unescaped component of the first segment called `name`."""
    fields = next(line for line in text.split("\r") if line.startswith(name)).split("|")
    value = fields[number - (name == "MSH")].split("^")[component - 1]
    return re.sub(r"\\(\w+)\\", lambda match: SEPARATORS.get(match[1]) or bytes.fromhex(match[1][1:]).decode(), value)
