import math

import jinja2
import pytest

from rerank.report import prose
from rerank.report.comparison import build_comparison_table

TEMPLATE = """
{% macro describe(title, count) %}
  {{ title }} reached
  {% if count %}
    {{ count | plural("user") }}.
  {% endif %}

  Gain: {{ 0.123 | change }}, nDCG {{ 0.5 | metric("ndcg") }}.
{% endmacro %}
"""


@pytest.fixture
def template(monkeypatch):
    loader = jinja2.DictLoader({"example.jinja": TEMPLATE})
    monkeypatch.setattr(prose._create_environment(), "loader", loader)
    return "example.jinja"


def test_only_the_templates_blank_lines_start_paragraphs(template):
    paragraphs = prose.render_paragraphs(template, "describe", title="{{ A }}\n\n<B>", count=1200)
    assert paragraphs == ["{{ A }} <B> reached 1,200 users.", "Gain: +12.3%, nDCG 0.5000."]


def test_a_missing_argument_raises(template):
    with pytest.raises(jinja2.UndefinedError, match="title"):
        prose.render_text(template, "describe", count=1)


def test_comparison_table_leads_with_diversity_per_impression():
    before = {"total_diversity": 10, "mixing": 0.5, "per_impression": 2, "ndcg": math.nan}
    after = {"total_diversity": 9, "mixing": 0.6, "per_impression": 3}
    assert build_comparison_table({"A": before, "B": after}).rows == [
        ["Diversity per impression", "2.00", "3.00", "+50.0%"],
        ["Total diversity", "10.0", "9.0", "-10.0%"],
        ["Mixing", "0.50", "0.60", ""],
    ]
    table = build_comparison_table({"A": before, "B": after, "C": {}}, ["per_impression"])
    assert table.rows == [["Diversity per impression", "2.00", "3.00 (+50.0%)", "-"]]
