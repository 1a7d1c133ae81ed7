# The question of job.yaml, answered by fusing the lists of its sasrec and of item_knn.yaml.
#   python prepare.py Beauty.txt prepared [--titles titles.csv]
#   DATA=$PWD/prepared rec run blend.yaml
# Only sasrec takes `features`, `train` and the sampler. Without titles, item_knn counts events alone.
model_dir: runs/beauty-blend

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

# The weights are left unset, so they are chosen on data.eval by the first metric.
model:
  type: blend
  models:
    - {type: sasrec, history: [history], num_layers: 1, dropout: 0.5, similarity: cosine, temperature: 0.07}
    - {type: item_knn, text_fields: [title], attribute_fields: [attributes]}

metrics: [ndcg@10, hit_rate@10]

train:
  num_epochs: 25
  early_stopping: {metric: ndcg@10, patience: 10}
  dense_optimizer:
    type: adam
    lr: 0.003
    schedule: &cosine {type: cosine, period: 25, by_epoch: true}
  sparse_optimizer: {type: adam, lr: 0.003, schedule: *cosine}
