# Run job.yaml first. Its export is the teacher.
model_dir: runs/student

data:
  train: data/train.jsonl
  eval: data/eval.jsonl
  label_fields: [orders]
  batch_size: 100

features:
  - {name: domain, type: email_domain, expression: "user:email", vocab: {}, embedding_dim: 4}
  - {name: item, type: id, num_buckets: 10, embedding_dim: 4}

model: {type: student, hidden_units: [8]}
loss: poisson

distillation:
  teacher: runs/orders/export
  share: 0.8

train:
  num_steps: 150
  dense_optimizer: {type: signum, lr: 0.01}
  sparse_optimizer: {type: signum, lr: 0.02, momentum: 0.8}
