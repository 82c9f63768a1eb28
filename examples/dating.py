"""Limit the exposure of the most recommended dating profiles with `max_audience`.

    python examples/dating.py LIBIMSETI/ratings.dat

The ratings are those of Brozovsky and Petricek (2007): user, profile and a rating out of 10.
"""

import sys

import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import svds

import rerank

ratings = pd.read_csv(sys.argv[1], names=["user_id", "item_id", "rating"])
(rows, users), (columns, profiles) = pd.factorize(ratings.user_id), pd.factorize(ratings.item_id)
centred = ratings.rating - ratings.groupby("user_id").rating.transform("mean")
left, weights, right = svds(sparse.csr_array((centred, (rows, columns))), 40, random_state=0)
model = rerank.wrap(
    (left * weights, right.T),
    ratings,
    user_ids=users,
    item_ids=profiles,
    exclude=[(user, user) for user in users],  # exclude each user's own profile
)
candidates, cap = model.candidates(), len(users) * 15 // 100
catalogue = pd.DataFrame({"item_id": profiles, "max_audience": cap})
capped = rerank.diversify(candidates, model.segments, catalogue=catalogue)

for name, lists in (("top 10", candidates.query("rank <= 10")), ("capped", capped.lists)):
    audiences = lists.item_id.value_counts()
    print(
        f"{name}: {(audiences > cap).sum()} profiles are shown to more than {cap} users, "
        f"and the most shown to {audiences.max()}"
    )
print(capped.summary)
