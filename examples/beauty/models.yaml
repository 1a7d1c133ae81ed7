# Overrides that turn job.yaml into each retrieval model, for benchmarks/retrieval.py.
sasrec: []
hstu: [model.type=hstu]
# These two learn only a row's own item, so each step of a history is a row.
dssm:
  - data.train=${DATA}/prefixes.csv
  - data.batch_size=1024
  - >-
    model={type: dssm, similarity: cosine, temperature: 0.1, output_dim: 128,
    user_tower: {hidden_units: []}, item_tower: {hidden_units: []}}
  - features.history.sequence_length=10
mind:
  - data.train=${DATA}/prefixes.csv
  - data.batch_size=1024
  - >-
    model={type: mind, history: [history], capsules: {max_k: 3}, output_dim: 128,
    concat_mlp: {hidden_units: []}, item_tower: {hidden_units: []}}
  - features.history.sequence_length=10
