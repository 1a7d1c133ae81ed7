# Speed workload: a step against the size of two tables. IDS is a file of random ids below TABLE_ROWS.
model_dir: runs/tables
seed: 0

data:
  train: ${IDS}
  label_fields: [label]
  batch_size: 1024

features:
  - {name: user_id, type: id, num_buckets: "${TABLE_ROWS}", embedding_dim: 32}
  - {name: item_id, type: id, num_buckets: "${TABLE_ROWS}", embedding_dim: 32}

model:
  type: deepfm
  hidden_units: [256, 128, 64]

loss: binary_cross_entropy

train:
  num_epochs: 1
  sparse_optimizer: {type: lazy_adam, lr: 0.001, lookup_decay: 0.01}
  dense_optimizer: {type: adam, lr: 0.001}
