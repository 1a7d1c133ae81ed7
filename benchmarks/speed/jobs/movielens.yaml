# Start-up workload: will a user rate a film 4 or 5? MOVIELENS holds MovieLens-100k as two CSV files.
model_dir: runs/movielens
seed: 0

data:
  train: ${MOVIELENS}/train.csv
  eval: ${MOVIELENS}/valid.csv
  label_fields: [liked]
  batch_size: 1024
  shuffle: true

features:
  - {name: user_id, type: id, expression: "user:user_id", num_buckets: 944, embedding_dim: 16}
  - {name: age, type: raw, expression: "user:age", boundaries: [18, 25, 35, 45, 50, 56], embedding_dim: 16}
  - {name: gender, type: id, expression: "user:gender", vocab_list: [F, M], embedding_dim: 16}
  - {name: occupation, type: id, expression: "user:occupation", hash_bucket_size: 500, embedding_dim: 16}
  - {name: zip_code, type: id, expression: "user:zip_code", hash_bucket_size: 20000, embedding_dim: 16}
  - {name: item_id, type: id, num_buckets: 1683, embedding_dim: 16}
  - {name: release_year, type: id, hash_bucket_size: 2000, embedding_dim: 16}
  - {name: genres, type: id, separator: "|", hash_bucket_size: 500, pooling: mean, embedding_dim: 16}

model:
  type: deepfm
  hidden_units: [256, 128, 64]

loss: binary_cross_entropy
metrics: [auc, log_loss, {type: grouped_auc, grouping_key: user_id}]

train:
  num_epochs: 20
  sparse_optimizer: {type: adagrad, lr: 0.01}
  dense_optimizer: {type: adam, lr: 0.001}
  early_stopping: {metric: auc, patience: 2}
