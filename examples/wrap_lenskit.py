from lenskit import topn_pipeline
from lenskit.als import ImplicitMFScorer
from lenskit.data import from_interactions_df
from ratings import load_ratings

import rerank

data = from_interactions_df(load_ratings())
pipeline = topn_pipeline(ImplicitMFScorer(embedding_size=32))
pipeline.train(data)

recommender = rerank.wrap(pipeline, data)
print(recommender.recommend(1))
print(recommender.result.summary)
