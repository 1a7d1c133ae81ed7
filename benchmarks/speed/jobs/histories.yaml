# Speed workload: DIN over two behaviour sequences. WORKLOADS is the folder that workloads.py wrote.
# For the encoded form, point train and eval at encoded/ and set data.fg_mode=none.
model_dir: runs/histories
seed: 0

data:
  train: ${WORKLOADS}/histories/raw/train/*.parquet
  eval: ${WORKLOADS}/histories/raw/eval/*.parquet
  label_fields: [label]
  batch_size: 2048

features:
  - {name: user_id, type: id, expression: "user:user_id", hash_bucket_size: 200000, embedding_dim: 16}
  - {name: item_id, type: id, hash_bucket_size: 100000, embedding_dim: 16}
  - {name: category, type: id, hash_bucket_size: 2000, embedding_dim: 16}
  - {name: tags, type: id, hash_bucket_size: 5000, embedding_dim: 16}
  - {name: price, type: raw}
  - {name: item_history, type: id, expression: "user:item_history", sequence_length: 50, hash_bucket_size: 100000, embedding_dim: 16, embedding_name: item_id}
  - {name: category_history, type: id, expression: "user:category_history", sequence_length: 50, hash_bucket_size: 2000, embedding_dim: 16, embedding_name: category}

model:
  type: din
  hidden_units: [256, 128, 64]
  sequences:
    - query: [item_id, category]
      history: [item_history, category_history]
      encoder: {type: din, hidden_units: [64, 32]}

loss: binary_cross_entropy
metrics: [auc]

train:
  num_epochs: 1
  sparse_optimizer: {type: adagrad, lr: 0.05}
  dense_optimizer: {type: adam, lr: 0.001}
