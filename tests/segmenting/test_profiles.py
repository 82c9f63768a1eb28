import json

import pandas as pd
from click.testing import CliRunner

from rerank.cli.main import main


def test_segment_command_prints_characteristic_items(tmp_path):
    rows = [(user, item) for user in range(30) for item in ("hit", "jazz" if user < 20 else "folk")]
    pd.DataFrame([*rows, (0, "rare")], columns=["user_id", "item_id"]).to_csv(
        tmp_path / "past.csv", index=False
    )
    (tmp_path / "items.csv").write_text(
        "item_id,title\njazz,Blue Notes\nrare,B-side\nhit,The Hit\n"
    )
    arguments = [
        "segment",
        str(tmp_path / "past.csv"),
        "-k2",
        "--catalogue",
        str(tmp_path / "items.csv"),
    ]
    summary = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)
    assert summary["sizes"] == {"0": 20, "1": 10}
    assert summary["telling_items"] == {"0": ["Blue Notes", "B-side"], "1": ["folk"]}
    assert "Blue Notes; B-side" in CliRunner().invoke(main, arguments).stderr
