import pandas as pd
from ratings import load_ratings
from rectools.dataset import Dataset
from rectools.models import EASEModel

import rerank

ratings = load_ratings()
dataset = Dataset.construct(
    ratings.assign(weight=1, datetime=pd.to_datetime(ratings.timestamp, unit="s"))
)
model = EASEModel().fit(dataset)

recommender = rerank.wrap(model, dataset)
print(recommender.recommend(1))
print(recommender.result.summary)
