import shutil
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest

from bundle_builder.demo.synthetic import simulate
from bundle_builder.training.run_directory import load_run, save_run, verify_members
from tests.hospitals import DEMO_TASK, run_home_command, run_installed_command, run_site_command, write_hospital


def test_demo_and_train_reject_a_directory_with_other_files(tmp_path, shipped):
    (tmp_path / "thesis.txt").write_text("mine")
    assert run_home_command("demo", tmp_path).exit_code == 2
    refused = run_home_command("train", DEMO_TASK, shipped / "home" / "site.yaml", "--out", tmp_path)
    assert (refused.exit_code, "contains other files" in " ".join(refused.stderr.split())) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_encrypted_key_needs_its_passphrase(tmp_path, shipped):
    secret, wrong = ({"ALLOGRAPH_PASSPHRASE": passphrase} for passphrase in ("long secret", "other"))
    assert "ALLOGRAPH_PASSPHRASE" in run_home_command("keygen", tmp_path / "k").stderr
    assert run_home_command("keygen", tmp_path / "k", env=secret).exit_code == 0
    assert (tmp_path / "k.key").stat().st_mode & 0o777 == 0o600
    assert "exists" in run_home_command("keygen", tmp_path / "k", "--no-passphrase").stderr
    export = ("export", shipped / "run", "--key", tmp_path / "k.key", "--out", tmp_path / "m.bundle")
    assert "does not open with this passphrase" in run_home_command(*export, env=wrong).stderr
    assert run_home_command(*export, env=secret).exit_code == 0
    assert run_site_command("inspect", tmp_path / "m.bundle", "--key", tmp_path / "k.pub").exit_code == 0


def test_export_fails_unless_onnx_agrees_with_the_trained_model(tmp_path, shipped):
    directory = shutil.copytree(shipped / "run", tmp_path / "run")
    run = load_run(directory)
    model = verify_members(run.members)
    network = onnx.load_from_string(run.members["networks/0-own.onnx"])
    (bias,) = [weights for weights in network.graph.initializer if weights.dims == [1]]
    bias.raw_data = (onnx.numpy_helper.to_array(bias) + 0.001).tobytes()
    run.members["networks/0-own.onnx"] = network.SerializeToString()
    save_run(directory, run, model)
    result = run_home_command("export", directory, "--key", shipped / "home.key", "--out", tmp_path / "m.bundle")
    assert (result.exit_code, "do not reproduce" in result.stderr, (tmp_path / "m.bundle").exists()) == (2, True, False)


@pytest.mark.simulation
def test_train_and_export_import_no_library_that_they_do_not_use(tmp_path, shipped):
    def list_imported_modules(call):
        program = f"import sys, bundle_builder; bundle_builder.{call}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split())

    write_hospital(simulate(400, seed=1), tmp_path / "home", edges={"embedder": "temporal"})
    assert not list_imported_modules(f"train({str(DEMO_TASK)!r}, 'home/site.yaml', 'run')") & {
        "torch",
        "torch_geometric",
    }
    assert not list_imported_modules(f"export('run', {str(shipped / 'home.key')!r}, 'model.bundle')") & {
        "torch",
        "sklearn",
    }


def test_a_missing_file_shows_no_traceback(tmp_path):
    result = run_installed_command("bundle-builder", "train", "task.yaml", "site.yaml", "--out", "run", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (2, "Error: task.yaml: No such file or directory\n")


@pytest.mark.parametrize("part", ["a word of 'reason_for_visit'", "a code group", "a tree leaf"])
def test_export_rejects_parts_estimated_from_few_patients(tmp_path, shipped, part):
    run = load_run(shipped / "run")
    if part == "a tree leaf":
        run = replace(run, leaf_patients=10)
    elif part == "a code group":
        run.members["model.json"] = run.members["model.json"].replace(b"digoxin", b"antivenom")
    else:
        run.members["schema.json"] = run.members["schema.json"].replace(b"wheeze", b"zebra")
    save_run(tmp_path, run, verify_members(run.members))
    result = run_home_command("export", tmp_path, "--key", shipped / "home.key", "--out", tmp_path / "m.bundle")
    assert (result.exit_code, f"11 patients: {part}." in result.stderr) == (1, True)
