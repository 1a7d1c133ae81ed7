# Which product will a user review next?
# The data is Amazon Beauty, 5-core (McAuley et al., 2015), as Beauty.txt of RUCAIBox/CIKM2020-S3Rec.
#   python prepare.py Beauty.txt prepared && DATA=$PWD/prepared rec run job.yaml
# The split is the papers' leave-one-out, for comparing with them. It trains on other users' later reviews,
# so a split in time, as `rec split-log` makes by default, is the better guide to live quality.
model_dir: runs/beauty

data:
  train: ${DATA}/train.csv
  eval: ${DATA}/valid.csv
  test: ${DATA}/test.csv
  batch_size: 128
  eval_batch_size: 1024

retrieval:
  item_id_field: item
  user_id_field: user
  seen_field: history
  exclude_seen: true
  items: ${DATA}/items.csv
  weight_field: weight
  sampler: {type: negative, num_sample: 1024, power: 0.5}

features:
  - &id
    name: item
    type: id
    expression: "item:item"
    vocab: {min_count: 1}
    embedding_name: item
    embedding_dim: 128
  - {<<: *id, name: history, expression: "user:history", sequence_length: 50}

model:
  type: sasrec
  history: [history]
  num_layers: 1
  dropout: 0.5
  similarity: cosine
  temperature: 0.07

metrics: [hit_rate@10, ndcg@10]

train:
  num_epochs: 25
  early_stopping: {metric: ndcg@10, patience: 10}
  dense_optimizer:
    type: adam
    lr: 0.003
    schedule: &cosine {type: cosine, period: 25, by_epoch: true}
  sparse_optimizer: {type: adam, lr: 0.003, schedule: *cosine}
