# Overrides that turn job.yaml into each retrieval model, for benchmarks/retrieval.py.
sasrec: []
hstu: [model.type=hstu]
# These three learn only a row's own item, so each step of a history is a row.
dssm:
  - data.train=${DATA}/prefixes.csv
  - data.batch_size=1024
  - >-
    model={type: dssm, similarity: cosine, temperature: 0.1, output_dim: 128,
    user_tower: {hidden_units: []}, item_tower: {hidden_units: []}}
  - features.history.sequence_length=10
dat:
  - data.train=${DATA}/prefixes.csv
  - data.batch_size=1024
  - >-
    features=[
    &id {name: item, type: id, expression: "item:item", vocab: {min_count: 1}, embedding_name: item, embedding_dim: 128},
    {<<: *id, name: history, expression: "user:history", sequence_length: 10},
    {<<: *id, name: item_augment, embedding_name: item_augment},
    {<<: *id, name: user_augment, expression: "user:history", sequence_length: 10, embedding_name: user_augment}]
  - "feature_groups={user: [], user_augment: [], item: [item], item_augment: [item_augment]}"
  - >-
    model={type: dat, similarity: cosine, temperature: 0.1, output_dim: 128, amm_u_weight: 0.05, amm_i_weight: 0.05,
    user_tower: {hidden_units: []}, item_tower: {hidden_units: []}, sequences: [
    {history: [history], encoder: pooling, group: user},
    {history: [user_augment], encoder: pooling, group: user_augment}]}
  - train.num_epochs=10
  - train.dense_optimizer.schedule.period=10
  - train.sparse_optimizer.schedule.period=10
mind:
  - data.train=${DATA}/prefixes.csv
  - data.batch_size=1024
  - >-
    model={type: mind, history: [history], capsules: {max_k: 3}, output_dim: 128,
    concat_mlp: {hidden_units: []}, item_tower: {hidden_units: []}}
  - features.history.sequence_length=10
