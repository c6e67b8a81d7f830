import os

from site_adapter.storage.lock import lock_directory


def test_temporary_file_that_is_open_elsewhere_is_removed_by_a_later_command(tmp_path, monkeypatch):
    paths = [tmp_path / ".scores.csv.1.partial", tmp_path / ".scratch-1" / "rows.csv"]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()

    def deny_permission(*arguments, **options):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", deny_permission)
        with lock_directory(tmp_path):
            assert [path.exists() for path in paths] == [True, True]
            patch.undo()
    with lock_directory(tmp_path):
        assert [path.exists() for path in paths] == [False, False]
