import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from bundle import UsageError, load_task
from bundle.limits import LIMITS
from bundle_builder.exporting.json_schemas import build_json_schemas
from site_adapter import load_site
from tests.hospitals import DEMO_TASK, limit_memory, run_installed_command

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("predict_at", "predict_att", "line 2, predict_att: Unknown key 'predict_att'. Did you mean 'predict_at'?"),
        ("kind: trend", "kind: trnd", "features.pulse: 'trnd' is not valid here. Did you mean 'trend'?"),
        ("normal:", "normall:", "features.hemoglobin.normall: Unknown key 'normall'. Did you mean 'normal'?"),
        ("[0, 120]", "[120, 0]", "features.age.range: Give the lower bound first"),
        ("24h", "24", "'+ 24' is not a duration"),
        ("  sex:", "  age:", "the key 'age' occurs twice"),
        ("  sex:", "\tsex:", "Indent with spaces"),
        ("name: demo-deterioration", "", "The key 'name' is needed"),
    ],
)
def test_errors_name_the_key(tmp_path, old, new, expected):
    (tmp_path / "task.yaml").write_text(DEMO_TASK.read_text().replace(old, new))
    with pytest.raises(UsageError) as error:
        load_task(tmp_path / "task.yaml")
    assert expected in str(error.value)


def test_scalars_load_as_strings(tmp_path):
    (tmp_path / "site.yaml").write_text("timezone: UTC\nvalues: {x: {042: no, 1.50: NA, U: null}}", encoding="utf-16")
    assert load_site(tmp_path / "site.yaml").values == {"x": {"042": "no", "1.50": "NA", "U": None}}


@pytest.mark.parametrize(
    "text",
    [
        "#" * (LIMITS.yaml_bytes + 1),
        "a: " + "[" * 100_000,
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        "a: &a [*a]",
    ],
    ids=["size", "nesting", "aliases", "cycle"],
)
def test_oversized_input_is_rejected_under_a_memory_limit(tmp_path, text):
    (tmp_path / "task.yaml").write_text(text)
    (tmp_path / "site.yaml").write_text("timezone: UTC")

    result = run_installed_command(
        "site-adapter", "check", "site.yaml", "--task", "task.yaml", cwd=tmp_path, preexec_fn=limit_memory, timeout=60
    )
    assert result.returncode == 2
    assert re.fullmatch(r"Error: task\.yaml.* the limits? of .*\n", result.stderr)


def test_the_json_schemas_are_current():
    assert {path.name: path.read_text() for path in (ROOT / "schemas").iterdir()} == build_json_schemas(), (
        "run `make schemas`"
    )


@pytest.mark.parametrize(
    "path", [*DEMO_TASK.parent.glob("*.yaml"), *ROOT.glob("examples/*/task.yaml")], ids=lambda path: path.parent.name
)
def test_json_schemas_accept_the_example_files(path):
    schema = json.loads(build_json_schemas()["task.schema.json" if path.stem == "task" else "site.schema.json"])
    content = json.loads(json.dumps(yaml.safe_load(path.read_text()), default=str))
    jsonschema.validate(content, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(content | {"colour": "red"}, schema)
