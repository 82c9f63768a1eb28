import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # implicit runs its own threads

import pandas as pd
from implicit.als import AlternatingLeastSquares
from ratings import load_ratings
from scipy.sparse import csr_matrix

import rerank

ratings = load_ratings()
rows, user_ids = pd.factorize(ratings.user_id)
columns, item_ids = pd.factorize(ratings.item_id)
matrix = csr_matrix((ratings.rating, (rows, columns)))
model = AlternatingLeastSquares(factors=32, random_state=0)
model.fit(matrix, show_progress=False)

recommender = rerank.wrap(model, matrix, user_ids=user_ids, item_ids=item_ids)
print(recommender.recommend(1))
print(recommender.result.summary)
