from cornac.data import Dataset
from cornac.models import BPR
from ratings import load_ratings

import rerank

rows = load_ratings()[["user_id", "item_id", "rating"]].itertuples(index=False)
train_set = Dataset.from_uir(list(rows))
model = BPR(k=32, learning_rate=0.01, seed=0).fit(train_set)

recommender = rerank.wrap(model, train_set)
print(recommender.recommend(1))
print(recommender.result.summary)
