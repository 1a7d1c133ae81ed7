# The Tree-based Deep Model on the rows of job.yaml, small enough for a laptop.
#   python prepare.py Beauty.txt prepared && DATA=$PWD/prepared rec run tdm.yaml
# A search costs thousands of scores for each user, so it is measured on a sample of the users.
model_dir: runs/beauty_tdm

data:
  train: ${DATA}/prefixes.csv
  eval: ${DATA}/valid_sample.csv
  batch_size: 128

retrieval:
  item_id_field: item
  user_id_field: user
  seen_field: history
  exclude_seen: true
  items: ${DATA}/items.csv

tree:
  branching: 12
  cluster_after: [1, 2]
  negatives: [1, 2, 8, 10]
  beam: 100

features:
  - &id
    name: item
    type: id
    expression: "item:item"
    vocab: {min_count: 1}
    embedding_name: item
    embedding_dim: 24
  - {<<: *id, name: history, expression: "user:history", sequence_length: 10}

model:
  type: tdm
  sequences:
    - history: [history]
      query: [item]
      encoder: {type: window_attention, windows: [1, 2, 7], hidden_units: [16]}
  hidden_units: [96, 32]
  norm: batch

metrics: [hit_rate@10, ndcg@10, hit_rate@50]

train:
  num_epochs: 4
  eval_every_steps: 100000  # Only at the end.
  report: false
  dense_optimizer:
    type: adam
    lr: 0.004
    schedule: &cosine {type: cosine, period: 4, by_epoch: true}
  sparse_optimizer: {type: adam, lr: 0.01, schedule: *cosine}
