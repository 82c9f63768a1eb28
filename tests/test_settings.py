import inspect
import pydoc
from pathlib import Path
from typing import get_type_hints

import pytest
from hypothesis import given

import rerank
from rerank import InputError, Settings
from rerank.cli.main import main
from rerank.settings import SETTING_DESCRIPTIONS, SettingKeywords, resolve_settings
from tests import strategies


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n": 61}, "more than depth"),
        ({"n": 3}, "keep=3 leaves no slot"),
        ({"n": 2.5}, "whole number"),
        ({"keep": True}, "whole number"),
        ({"depth": 1001}, "1,000"),
        ({"q": -1}, "from 0 to 20"),
        ({"loss": float("nan")}, "loss is nan"),
        ({"loss": "0.1"}, "loss is '0.1'"),
        ({"max_user_loss": -1}, "max_user_loss"),
        ({"units": "stars"}, "'relative' or 'score'"),
        ({"units": "score"}, "explicit loss"),
        ({"head_weight": 2}, "from 0 to 1"),
        ({"min_reach": 1.1}, "from 0 to 1"),
        ({"max_segment_loss": -1}, "max_segment_loss"),
        ({"target": "fair"}, "'even' or 'population'"),
        ({"slots": [3]}, "from 4 to 10"),
        ({"slots": [11]}, "from 4 to 10"),
        ({"slots": [4, 4]}, "different positions"),
        ({"slots": []}, "one or more"),
        ({"slots": "4,7"}, "whole number"),
        ({"max_per_category": 0}, "whole number"),
        ({"los": 1}, "Unknown setting 'los'"),
    ],
)
def test_invalid_settings_raise_input_error(values, message):
    with pytest.raises(InputError, match=message):
        resolve_settings(None, values)


def test_keywords_override_settings_and_the_user_limit_derives_from_loss():
    settings = resolve_settings(Settings(n=5), {"loss": 0.25})
    assert (settings.n, settings.loss, settings.user_ceiling) == (5, 0.25, 0.75)


def test_changing_units_requires_an_explicit_loss():
    with pytest.raises(InputError, match="explicit loss"):
        resolve_settings(Settings(loss=0.2), {"units": "score"})


@given(settings=strategies.settings())
def test_settings_round_trip_through_a_file(tmp_path_factory, settings):
    path = tmp_path_factory.getbasetemp() / "settings.toml"
    settings.save(path)
    assert Settings.load(path) == settings


def test_format_version_1_loads():
    assert Settings.load(Path(__file__).parent / "stored/settings-v1.toml") == Settings(
        n=5,
        keep=2,
        depth=40,
        q=2,
        loss=0.1,
        max_user_loss=0.25,
        units="score",
        head_weight=0.5,
        seed=7,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format_version = 3", "Upgrade"),
        ("n = ", "not a TOML"),
        ("lost = 1", "Unknown setting"),
        ("", "no settings"),
    ],
)
def test_invalid_files_raise_input_error(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Settings.load(tmp_path / "s.toml")


def test_format_version_2_loads():
    loaded = Settings.load(Path(__file__).parent / "stored/settings-v2.toml")
    assert (loaded.n, loaded.max_segment_loss, loaded.min_reach) == (5, 0.12, 0.7)
    assert (loaded.target, loaded.slots, loaded.max_per_category) == ("population", (3, 5), 2)


def test_keyword_type_hints_match_the_settings_fields():
    assert get_type_hints(SettingKeywords) == get_type_hints(Settings)


@pytest.mark.parametrize(
    "name",
    [
        "diversify",
        "diversify_arrays",
        "random_slots",
        "wrap",
        "OnlineReranker",
        "tune",
        "benchmark",
    ],
)
def test_signatures_and_help_show_every_setting(name):
    function = getattr(rerank, name)
    parameters, text = inspect.signature(function).parameters, pydoc.render_doc(function)
    for setting in SETTING_DESCRIPTIONS.keys() - {"loss" if name == "tune" else None}:
        assert parameters[setting].kind is inspect.Parameter.KEYWORD_ONLY
        assert setting in text
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())


@pytest.mark.parametrize("command", ["run", "tune"])
def test_the_command_line_has_every_setting(command):
    options = {flag for option in main.commands[command].params for flag in option.opts}
    expected = SETTING_DESCRIPTIONS.keys() - {"loss" if command == "tune" else None}
    assert {f"--{name.replace('_', '-')}" for name in expected} <= options


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[1] / "docs/settings.md").read_text(encoding="utf-8")
    assert all(f"| `{name}` |" in page for name in SETTING_DESCRIPTIONS)
