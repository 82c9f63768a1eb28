from ratings import load_ratings
from surprise import SVD, Dataset, Reader

import rerank

table = load_ratings()[["user_id", "item_id", "rating"]]
trainset = Dataset.load_from_df(table, Reader(rating_scale=(0.5, 5))).build_full_trainset()
model = SVD(random_state=0).fit(trainset)

# The mean loss per user is at most 0.02 predicted stars.
recommender = rerank.wrap(model, trainset, loss=0.02, units="score")
print(recommender.recommend(1))
print(recommender.result.summary)
