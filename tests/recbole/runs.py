"""Real training runs of RecBole on a small synthetic data set."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd

import rerank
from rerank.recbole.compatibility import preserve_global_state

USERS, ITEMS = 48, 60
COLUMNS = {"inter": ["user_id", "item_id", "rating", "timestamp"]}
SEQUENTIAL = {"train_neg_sample_args": None, "MAX_ITEM_LIST_LENGTH": 6, "hidden_size": 16}


def make_purchases(repeats=False):
    """Return 12 purchases per user, from one of three clusters of 20 items."""
    random = np.random.default_rng(1)
    rows = [
        (f"u{user}", f"i{user % 3 + 3 * item}", 1 + (item + (time == 0)) % 5, time * USERS + user)
        for user in range(USERS)
        for time, item in enumerate(random.choice(ITEMS // 3, 12, replace=repeats))
    ]
    columns = ["user_id:token", "item_id:token", "rating:float", "timestamp:float"]
    return pd.DataFrame(rows, columns=columns).sample(frac=1, random_state=0)


def write_files(directory, files):
    """Save tables as the atomic files of the data set "shop", and return its directory."""
    (shop := Path(directory) / "shop").mkdir(parents=True, exist_ok=True)
    for suffix, table in files.items():
        pd.DataFrame(table).to_csv(shop / f"shop.{suffix}", sep="\t", index=False)
    return shop


def train_run(model, directory, files=None, *, split_seed=None, validate=True, **options):
    """Train as `run_recbole` does, unless `split_seed` replaces the configuration's seed."""
    rerank.recbole.repair()
    import torch
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.utils import get_trainer, init_seed

    shop = write_files(directory, {"inter": make_purchases()} if files is None else files)
    defaults = {
        "data_path": str(directory),
        "checkpoint_dir": str(directory / "saved"),
        "use_gpu": False,
    }
    defaults |= {"stopping_step": 20}
    defaults |= {"load_col": COLUMNS, "epochs": 20, "learning_rate": 0.05, "embedding_size": 16}
    with preserve_global_state(), contextlib.chdir(directory):
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # for pretrained checkpoints
        config = Config(model, "shop", config_dict=defaults | options)
        init_seed(split_seed or config["seed"], True)
        dataset = create_dataset(config)
        loaders = data_preparation(config, dataset)
        init_seed(config["seed"], True)
        model = config.model_class(config, loaders[0]._dataset)
        trainer = get_trainer(config["MODEL_TYPE"], config["model"])(config, model)
        # RecBole names a checkpoint by the second in which its run began.
        run_count = len(list(directory.glob("saved/run*")))
        path = trainer.saved_model_file = str(directory / "saved" / f"run{run_count}.pth")
        if config["epochs"]:
            trainer.fit(loaders[0], loaders[1] if validate else None, verbose=False)
            best = torch.load(path, weights_only=False)
            model.load_state_dict(best["state_dict"])
            model.load_other_parameter(best["other_parameter"])
        trainer.tensorboard.close()
    return SimpleNamespace(
        model=model, dataset=dataset, loaders=loaders, trainer=trainer, path=Path(path), shop=shop
    )


def to_token_frame(data):
    """Return the user and item tokens of a loader or a Dataset."""
    data = getattr(data, "_dataset", data)
    fields = "user_id", "item_id"
    return pd.DataFrame({f: data.id2token(f, data.inter_feat[f].numpy()) for f in fields})


def to_pair_set(*tables):
    return {pair for table in tables for pair in zip(table.user_id, table.item_id, strict=True)}
