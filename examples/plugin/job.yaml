model_dir: runs/orders

data:
  train: data/train.jsonl
  eval: data/eval.jsonl
  label_fields: [orders]
  batch_size: 100

features:
  - {name: domain, type: email_domain, expression: "user:email", vocab: {}, embedding_dim: 8}
  - {name: item, type: id, num_buckets: 10, embedding_dim: 8}

model: {type: bi_interaction, hidden_units: [16]}
loss: poisson

train:
  num_steps: 150
  dense_optimizer: {type: signum, lr: 0.005}
  sparse_optimizer: {type: signum, lr: 0.02, momentum: 0.8}
