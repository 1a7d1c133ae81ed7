# Will a user click on an item? `make demo` writes the data with generate.py, trains, and predicts.
model_dir: runs/demo

data:
  train: data/train.parquet
  eval: data/eval.parquet
  label_fields: [clicked]
  batch_size: 512

features:
  - {name: user_id, type: id, expression: "user:user_id", hash_bucket_size: 5000, embedding_dim: 8}
  - {name: age, type: raw, expression: "user:age", boundaries: [20, 30, 40, 50, 60], embedding_dim: 8}
  - {name: item_id, type: id, num_buckets: 300, embedding_dim: 8}
  - {name: genre, type: id, vocab_list: [comedy, drama, history, music, science, sport], embedding_dim: 8}
  - {name: price, type: raw, boundaries: [10, 20, 30, 40], embedding_dim: 8}

model:
  type: deepfm
  hidden_units: [64, 32]

loss: binary_cross_entropy
metrics: [auc, log_loss, {type: grouped_auc, grouping_key: user_id}]

train:
  num_epochs: 5
  sparse_optimizer: {type: adagrad, lr: 0.05}
  dense_optimizer: {type: adam, lr: 0.001}
  early_stopping: {metric: auc, patience: 2}
