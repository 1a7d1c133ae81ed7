# Speed workload: DeepFM on Criteo-shaped rows. WORKLOADS is the folder that workloads.py wrote.
# For the encoded form, point train and eval at encoded/ and set data.fg_mode=none.
model_dir: runs/clicks
seed: 0

data:
  train: ${WORKLOADS}/clicks/raw/train/*.parquet
  eval: ${WORKLOADS}/clicks/raw/eval/*.parquet
  label_fields: [label]
  batch_size: 8192

features:
  - {name: int_0, type: raw}
  - {name: int_1, type: raw}
  - {name: int_2, type: raw}
  - {name: int_3, type: raw}
  - {name: int_4, type: raw}
  - {name: int_5, type: raw}
  - {name: int_6, type: raw}
  - {name: int_7, type: raw}
  - {name: int_8, type: raw}
  - {name: int_9, type: raw}
  - {name: int_10, type: raw}
  - {name: int_11, type: raw}
  - {name: int_12, type: raw}
  - {name: cat_0, type: id, hash_bucket_size: 1460, embedding_dim: 16}
  - {name: cat_1, type: id, hash_bucket_size: 583, embedding_dim: 16}
  - {name: cat_2, type: id, hash_bucket_size: 1000000, embedding_dim: 16}
  - {name: cat_3, type: id, hash_bucket_size: 1000000, embedding_dim: 16}
  - {name: cat_4, type: id, hash_bucket_size: 305, embedding_dim: 16}
  - {name: cat_5, type: id, hash_bucket_size: 24, embedding_dim: 16}
  - {name: cat_6, type: id, hash_bucket_size: 12517, embedding_dim: 16}
  - {name: cat_7, type: id, hash_bucket_size: 633, embedding_dim: 16}
  - {name: cat_8, type: id, hash_bucket_size: 3, embedding_dim: 16}
  - {name: cat_9, type: id, hash_bucket_size: 93145, embedding_dim: 16}
  - {name: cat_10, type: id, hash_bucket_size: 5683, embedding_dim: 16}
  - {name: cat_11, type: id, hash_bucket_size: 1000000, embedding_dim: 16}
  - {name: cat_12, type: id, hash_bucket_size: 3194, embedding_dim: 16}
  - {name: cat_13, type: id, hash_bucket_size: 27, embedding_dim: 16}
  - {name: cat_14, type: id, hash_bucket_size: 14992, embedding_dim: 16}
  - {name: cat_15, type: id, hash_bucket_size: 1000000, embedding_dim: 16}
  - {name: cat_16, type: id, hash_bucket_size: 10, embedding_dim: 16}
  - {name: cat_17, type: id, hash_bucket_size: 5652, embedding_dim: 16}
  - {name: cat_18, type: id, hash_bucket_size: 2173, embedding_dim: 16}
  - {name: cat_19, type: id, hash_bucket_size: 4, embedding_dim: 16}
  - {name: cat_20, type: id, hash_bucket_size: 1000000, embedding_dim: 16}
  - {name: cat_21, type: id, hash_bucket_size: 18, embedding_dim: 16}
  - {name: cat_22, type: id, hash_bucket_size: 15, embedding_dim: 16}
  - {name: cat_23, type: id, hash_bucket_size: 286181, embedding_dim: 16}
  - {name: cat_24, type: id, hash_bucket_size: 105, embedding_dim: 16}
  - {name: cat_25, type: id, hash_bucket_size: 142572, embedding_dim: 16}

model:
  type: deepfm
  hidden_units: [256, 128, 64]

loss: binary_cross_entropy
metrics: [auc]

train:
  num_epochs: 1
  sparse_optimizer: {type: adagrad, lr: 0.05}
  dense_optimizer: {type: adam, lr: 0.001}
