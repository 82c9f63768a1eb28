import os
import subprocess
import sys

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from rerank.data.id_codes import compute_id_code, compute_id_codes
from rerank.data.ids import normalize_id


def test_text_codes_are_the_siphash_that_python_uses():
    texts = [("é" + "abcdefghijklmnopqrstuvwxyz")[:length] for length in range(1, 27)]
    script = f"print(*(hash(text.encode()) for text in {texts!a}))"
    environment = os.environ | {"PYTHONHASHSEED": "0"}  # which makes the key zero
    hashes = subprocess.check_output([sys.executable, "-c", script], env=environment).split()
    expected = [2**62 + int(value) % 2**64 // 4 for value in hashes]
    assert compute_id_codes(pd.Index(texts), "item").tolist() == expected


@given(st.lists(st.text("019.-a \0é\u2003", min_size=1).filter(str.strip) | st.integers().map(str)))
def test_ids_share_a_code_exactly_if_their_normalized_text_is_equal(ids):
    codes = compute_id_codes(ids, "item").tolist()
    assert codes == [compute_id_code(value, "item") for value in ids]
    keys = list(map(normalize_id, ids))
    assert len(set(codes)) == len(set(keys)) == len(set(zip(codes, keys, strict=True)))


def test_small_integers_are_their_own_code():
    assert compute_id_codes(["0", "70", str(2**62 - 1)], "item").tolist() == [0, 70, 2**62 - 1]
    assert compute_id_codes(["00", "-7", str(2**62), "9" * 19], "item").min() > 2**62
