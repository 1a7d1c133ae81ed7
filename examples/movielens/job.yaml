# Will a user rate a film 4 or 5?
# The data is MovieLens-100k (ml-100k at grouplens.org; Harper and Konstan, 2015; for research only).
#   python prepare.py ml-100k prepared && DATA=$PWD/prepared rec run job.yaml
# The ratings are split at random, not in time, so the metrics are optimistic for later ratings.
model_dir: runs/movielens

data:
  train: ${DATA}/train.csv
  eval: ${DATA}/valid.csv
  label_fields: [liked]
  batch_size: 1024

features:
  - &id {name: user_id, type: id, expression: "user:user_id", vocab: {min_count: 1}, embedding_dim: 15}
  - {<<: *id, name: gender, expression: "user:gender"}
  - {<<: *id, name: occupation, expression: "user:occupation"}
  - {name: age, type: raw, expression: "user:age", boundaries: [18, 25, 35, 45, 50, 56], embedding_dim: 15}
  - {<<: *id, name: item_id, expression: "item:item_id"}
  - {<<: *id, name: release_year, expression: "item:release_year"}
  - {<<: *id, name: genres, expression: "item:genres", separator: "|", pooling: mean}
  - {<<: *id, name: history, expression: "user:history", separator: ";", pooling: mean}

model:
  type: deepfm
  hidden_units: [128, 64]
  norm: batch
  dropout: 0.2

train:
  num_epochs: 12
  ema_decay: 0.99
  dense_optimizer:
    type: adam
    lr: 0.002
    schedule: &cosine {type: cosine, period: 12, by_epoch: true}
  # Small data needs L2 on the tables. Batch norm lets the layers use the small vectors that it leaves.
  sparse_optimizer: {type: adam, lr: 0.002, weight_decay: 0.03, schedule: *cosine}
  checkpoint: {every_epochs: null}
