import pytest

from retrace import RetraceError
from retrace_rpc.settings import Settings


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("RETRACE_HOME", f"{tmp_path}\r")


def test_variables_from_a_file_saved_on_windows_mean_what_they_say(tmp_path, monkeypatch):
    monkeypatch.setenv("RETRACE_MODEL", "default \r")
    settings = Settings.from_environment()
    assert (settings.home, settings.model) == (tmp_path, "default")


def test_a_mistyped_home_folder_and_a_damaged_stack_file_are_named(tmp_path, monkeypatch):
    (tmp_path / "stack.json").write_text("{")
    with pytest.raises(RetraceError, match=r"stack\.json"):
        Settings.from_environment()
    monkeypatch.setenv("RETRACE_SCENES", "~scenes/hall")
    with pytest.raises(RetraceError, match="~scenes/hall"):
        Settings.from_environment()
