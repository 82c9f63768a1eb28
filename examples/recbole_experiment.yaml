model: EASE
dataset: ml-100k
load_col:
  inter: [user_id, item_id]
  user: [user_id, occupation]
metrics: [NDCG, Recall, ItemCoverage, AudienceDiversity]
topk: [10]
valid_metric: NDCG@10
show_progress: false

rerank:
  segment_col: occupation
  loss: 0.05
