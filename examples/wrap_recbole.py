"""Tune on the validation split, then let RecBole score the test split.

RecBole's Trainer creates `saved/` and `log_tensorboard/` in the working directory.
"""

from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.general_recommender import EASE
from recbole.utils import get_trainer, init_seed

import rerank

rerank.recbole.repair()  # RecBole needs this on current numpy, scipy, pandas and torch
config = Config(model="EASE", dataset="ml-100k")
init_seed(config["seed"], config["reproducibility"])
dataset = create_dataset(config)
train_data, valid_data, test_data = data_preparation(config, dataset)
model = EASE(config, train_data.dataset)
get_trainer(config["MODEL_TYPE"], "EASE")(config, model).fit(train_data, verbose=False)

valid = rerank.wrap(model, dataset, split="valid")
tuned = rerank.tune(valid.candidates(), valid.segments, valid.held_out(), max_ndcg_drop=0.05)

recommender = rerank.wrap(model, dataset, split="test", settings=tuned.settings)
print("Top 10:   ", rerank.recbole.evaluate(recommender, reranked=False))
print("Re-ranked:", rerank.recbole.evaluate(recommender))
print(recommender.result.summary)
