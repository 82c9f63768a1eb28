import pytest

from rerank.report.text import CodeBlock, TextTable, WarningBlock, format_as_html, format_as_text


def make_blocks(text):
    return [text, WarningBlock(text), CodeBlock(text), TextTable([text, "b"], [["a", text]])]


@pytest.mark.parametrize("escape", ["\x1b", "\x9b", "\r", "\x08", "\x07", "\u202e", "\ud800"])
def test_no_block_contains_a_control_character(escape):
    for block in make_blocks(f"new{escape}[2J"):
        for shown in (format_as_text([block]), format_as_html(block)):
            assert escape not in shown
            assert f"new{ascii(escape)[1:-1]}[2J" in shown


def test_other_scripts_and_joined_emoji_are_not_escaped():
    text = "Amélie 千尋 فیلم 👩\u200d🚀"
    assert all(text in format_as_text([block]) for block in make_blocks(text))


def test_tags_stay_text():
    assert all("&lt;b&gt;" in format_as_html(block) for block in make_blocks("<b>"))


def test_words_align_left_and_numbers_right():
    table = TextTable(["a", "b", "c"], [["one", "two", "100"]], text_column_count=2)
    assert table.to_text() == "a    b      c\none  two  100"
