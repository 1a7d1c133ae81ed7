model_dir: run
data:
  train: train.parquet
  eval: eval.parquet
  label_fields:
  - label
  batch_size: 64
features:
- name: user
  type: id
  expression: user:user
  num_buckets: 20
  embedding_dim: 4
- name: item
  type: id
  vocab:
    min_count: 1
  embedding_dim: 4
- name: tags
  type: id
  separator: '|'
  hash_bucket_size: 20
  pooling: mean
  embedding_dim: 4
- name: price
  type: raw
model:
  type: deepfm
  hidden_units:
  - 8
train:
  sparse_optimizer:
    type: adagrad
    lr: 0.1
  dense_optimizer:
    type: adam
    lr: 0.01
  tensorboard: false
