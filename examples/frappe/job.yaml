# Will a user open this app in this context? Ten ids a row.
# The data is Frappe (Baltrunas, Church, Karatzoglou and Oliver, 2015; for research only), in the form of
# Frappe_x1 of the BARS benchmark. DATA is the folder of its train.csv and valid.csv.
# That benchmark splits its rows at random, so the metrics are for comparing with its figures.
model_dir: runs/frappe

data:
  train: ${DATA}/train*.csv
  eval: ${DATA}/valid.csv
  label_fields: [label]
  batch_size: 2048

features:
  - &id {name: user, type: id, vocab: {min_count: 1}, embedding_dim: 15}
  - {<<: *id, name: item}
  - {<<: *id, name: daytime}
  - {<<: *id, name: weekday}
  - {<<: *id, name: isweekend}
  - {<<: *id, name: homework}
  - {<<: *id, name: cost}
  - {<<: *id, name: weather}
  - {<<: *id, name: country}
  - {<<: *id, name: city}

model:
  type: deepfm
  hidden_units: [256, 128]
  norm: batch

train:
  num_epochs: 12
  ema_decay: 0.99
  dense_optimizer:
    type: adam
    lr: 0.002
    schedule: &cosine {type: cosine, period: 12, by_epoch: true}
  # Small data needs L2 on the tables. Batch norm lets the layers use the small vectors that it leaves.
  sparse_optimizer: {type: adam, lr: 0.002, weight_decay: 0.02, schedule: *cosine}
  checkpoint: {every_epochs: null}
