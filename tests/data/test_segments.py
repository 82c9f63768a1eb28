import pandas as pd
import pytest

from rerank import InputError
from rerank.data.column_spec import ColumnSpec
from rerank.data.segments import read_segments

USERS = pd.DataFrame(
    {
        "user_id": [1, 2, 3, 4, 5, 6],
        "gender": ["M", "F", "F", None, "F", "M"],
        "age": [25, 25, 9, 25, 25, None],
    }
)


@pytest.mark.parametrize("selected", [["gender", "age"], ("Gender", 3)])
@pytest.mark.parametrize("saved", [False, True])
def test_several_columns_are_crossed(tmp_path, selected, saved):
    USERS.to_csv(tmp_path / "users.csv", index=False)
    segments = read_segments(
        tmp_path / "users.csv" if saved else USERS, ColumnSpec(segment=selected)
    )
    assert {int(user): name for user, name in segments.to_series().items()} == {
        1: "gender=M, age=25",
        2: "gender=F, age=25",
        3: "gender=F, age=9",
        5: "gender=F, age=25",
    }
    assert segments.parts["gender"].tolist() == ["F", "F", "M"]
    assert list(map(float, segments.parts["age"])) == [9, 25, 25]
    assert segments.roles["segment"] == "gender x age"


def test_list_of_one_column_is_that_column():
    segments = read_segments(USERS, ColumnSpec(segment=["gender"]))
    assert (segments.labels.tolist(), segments.parts) == (["F", "M"], {})


def test_too_many_combinations_are_rejected():
    users = (
        pd.DataFrame({"user_id": range(1600)}).eval("a = user_id // 40").eval("b = user_id % 40")
    )
    with pytest.raises(InputError, match="1,600 different segments"):
        read_segments(users, ColumnSpec(segment=["a", "b"]))


def test_missing_crossed_column_error_names_the_option():
    with pytest.raises(InputError, match=r"--segment-col \(segment_col=\) is 'city'"):
        read_segments(USERS, ColumnSpec(segment=["age", "city"]))
